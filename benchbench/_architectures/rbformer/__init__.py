"""The RBFormer family of Cheng et al. (arXiv 2309.13245). docs/training.md#choose-an-architecture explains its terms."""
