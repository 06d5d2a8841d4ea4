"""From the tensor IR to kernels and a host program that launches them."""
