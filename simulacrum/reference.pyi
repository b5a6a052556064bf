from reference import forager as forager
