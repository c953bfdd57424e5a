"""Write the list of decoders that share prefixes, and the docs' table, from what the test finds."""

from multiprocessing import Pool

from tests.conformance import listing
from tests.conformance.building import TYPES
from tests.conformance.checking import outcome

if __name__ == "__main__":
    with Pool(2) as pool:
        outcomes = dict(zip(TYPES, pool.map(outcome, TYPES), strict=True))
    on_tree = [name for name, found in outcomes.items() if found.path == "tree"]
    listing.TREE_FILE.write_text("".join(f"{name}\n" for name in on_tree))
    listing.write_table({name: listing.heading(found) for name, found in outcomes.items()})
