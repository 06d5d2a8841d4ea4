"""Groups straight-line ops into kernels, and chooses each one's grid."""
