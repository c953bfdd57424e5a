"""Tensors in, fitted values out: linear heads, risk bounds and the early-exit gate."""

from probes.bounds import binomial_upper_bound, n_groups_needed, risk_p_value
from probes.certificate import Certificate, certify
from probes.design import Design
from probes.errors import ProbeError
from probes.fitting import fit_logistic, fit_ridge
from probes.gate import Gate, Readouts
from probes.head import LinearHead
from probes.tuning import fit_heads

__all__ = [
    "Certificate",
    "Design",
    "Gate",
    "LinearHead",
    "ProbeError",
    "Readouts",
    "binomial_upper_bound",
    "certify",
    "fit_heads",
    "fit_logistic",
    "fit_ridge",
    "n_groups_needed",
    "risk_p_value",
]
