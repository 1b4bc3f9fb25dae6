"""`tailrace serve --replicas N`: Ray Serve places replicas, routes to them and replaces them."""
