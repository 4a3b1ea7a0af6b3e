"""Second derivatives for the nodes of torch's graph whose own are missing, wrong or slow. See `rule`."""
