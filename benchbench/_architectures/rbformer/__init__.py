"""The RBFormer family of Cheng et al. (arXiv 2309.13245).

The names are the paper's. A stacking is a layout of stages, the mixer mixes tokens, the CMLP mixes each
token's channels, and `ori` is a part's original form in ViT or MLP-Mixer.

The definitions come from the paper's appendix and the authors' code (ChaduCheng/RBFormer), which do not pin
down the published networks. These choices are ours:

- The paper never defines PCONV. It is CvT's embedding here, since the row that stands for CvT has it.
- In their code, ImagePy's CONV mixer has only 1 x 1 convolutions, which equals `ori`. Ours is the depthwise
  form at stride 1.
- Their one hierarchical VMLP repeats the CMLP, which mixes no tokens. Ours has the token MLP in each window
  or square, or the depthwise form.
- Their ImagePy's widths shrink. Ours has NesT's widths and heads, and its learnt position embedding in each
  stage. The CNN and Swin stackings have no such embedding.
- Their code simplifies Swin's position bias and patch merging. Ours are timm's.
- Equation S5 makes the CMLP the head, and the text has a class token. We follow their code, which has
  neither, and which leaves the initial weights at torch's defaults.

These faults of their code are not copied:

- OriViT uses one block's weights at every depth, and scales attention by the full width, not a head's.
- The hierarchies' convolutional CMLP has 4 hidden channels rather than four times the width.
- The CNN stacking has 13 blocks, and the ImageNet script builds 6.
"""
