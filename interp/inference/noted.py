"""Tables that print the sentences in their `attrs["note"]` below themselves."""

from html import escape

import pandas as pd


class NotedSeries(pd.Series):
    def __repr__(self) -> str:
        return f"{super().__repr__()}\n{self.attrs.get('note', '')}"


class NotedTable(pd.DataFrame):
    def __repr__(self) -> str:
        return f"{super().__repr__()}\n{self.attrs.get('note', '')}"

    def _repr_html_(self) -> str:
        return f"{super()._repr_html_()}<pre>{escape(self.attrs.get('note', ''))}</pre>"
