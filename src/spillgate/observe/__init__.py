"""Ways to see a shedder: `prometheus`, `otel` and the `status` page. `catalog` lists the metrics once."""
