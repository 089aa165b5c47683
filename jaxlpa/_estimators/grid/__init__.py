"""Local polynomial M-estimation on a regular grid."""
