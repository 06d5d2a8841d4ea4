"""Which inputs each result's gradient reaches, so that autograd gets the edges that eager has."""
