"""Parts that several tests share. None of it is in the product."""
