"""Networks at their own width: at initialisation, to order 1/width, and after data."""
