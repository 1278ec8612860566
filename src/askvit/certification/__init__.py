"""Randomized smoothing (Cohen et al., 2019): votes under Gaussian noise, and the tests that decide on them."""
