"""The image study's behavioural experiments: what a model says about mazes."""

from interp.mazes.behaviour.run import Behaviour, run_behaviour

__all__ = ["Behaviour", "run_behaviour"]
