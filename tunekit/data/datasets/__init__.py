"""Stage 5: the components that a config's `dataset` names, each of which joins the stages before."""
