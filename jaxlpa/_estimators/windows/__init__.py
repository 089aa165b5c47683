"""Local polynomial M-estimation at scattered points, with given windows or Lepski's rule."""
