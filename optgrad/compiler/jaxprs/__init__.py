"""Read and edit traced functions, which JAX calls jaxprs."""
