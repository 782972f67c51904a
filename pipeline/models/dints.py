"""MONAI's DiNTS with a fixed architecture, in a form that a model file can describe."""

import contextlib
import io
from typing import Any

import numpy as np
import torch
from monai.networks.nets import DiNTS, TopologyInstance


class SearchedDiNTS(DiNTS):
    """A DiNTS network whose arguments are lists and mappings instead of arrays and modules.

    Args:
        dints_space: The arguments of `TopologyInstance`, with `arch_code` as nested lists.
        node_a: For each block and depth, whether the node is active.
        arguments: The other arguments of `DiNTS`.
    """

    def __init__(
        self, dints_space: dict[str, Any], node_a: list[list[float]], **arguments: Any
    ) -> None:
        arch_code = [np.array(code) for code in dints_space["arch_code"]]
        with contextlib.redirect_stdout(io.StringIO()):  # The constructor prints a timestamp.
            topology = TopologyInstance(**{**dints_space, "arch_code": arch_code})
        super().__init__(topology, node_a=torch.tensor(node_a), **arguments)
