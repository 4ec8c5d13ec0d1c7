"""The adversarial attacks, all of which act on N x 3 x H x W floats in 0..1."""
