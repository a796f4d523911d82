"""Form the Hessian, or its products with vectors."""
