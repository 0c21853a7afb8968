"""Conversion: teaching a frozen model, through one new head in each layer, which keys it can forget.

`run` goes from files to an adapter. The `recipe` trains a `student` on windows from the `mix`, `steering` sets the
weight of its memory loss, and `hardening` turns it into the model that is served. `report` measures that.
"""
