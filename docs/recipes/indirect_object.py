"""The indirect-object circuit (Wang et al., 2022)."""

from pathlib import Path

import made_data
import tyro

import interp


def main(
    file: Path | None = None,
    model: str = "openai-community/gpt2",
    n: int = 30,
    out: Path = Path("runs/circuit"),
):
    """A file has the columns sentence, counterfactual, right and wrong."""
    file = file or made_data.saved(made_data.indirect_objects, n, out)
    loaded = interp.load_model(model)
    sources = interp.read_examples(file, template="{sentence}", chat=False)
    intos = interp.read_examples(
        file, template="{counterfactual}", label_columns="sentence", chat=False
    )
    pairs = (loaded, sources, intos, ["{right}", "{wrong}"])

    heads = interp.patching_sweep(*pairs, site="heads")
    direct = interp.path_patching_sweep(*pairs)
    name_movers = direct.top_heads(3)
    inhibition = interp.path_patching_sweep(*pairs, receivers=name_movers, via="queries")
    print(heads)
    print("Name movers:", name_movers, "Negative ones:", direct.top_heads(2, lowest=True))
    print("S-inhibition heads:", inhibition.top_heads(4))

    heads.save(out / "heads")
    direct.save(out / "to-logits")
    inhibition.save(out / "to-name-movers")
    interp.make_report(out).save(out)


if __name__ == "__main__":
    tyro.cli(main)
