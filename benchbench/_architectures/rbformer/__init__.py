"""The RBFormer family of Cheng et al. (arXiv 2309.13245)."""
