# Prometheus alert rules for Spillgate. Tests are in alerts.test.yml: promtool test rules alerts.test.yml
groups:
  - name: spillgate
    rules:
      # Refused, left in the queue, or admitted and not answered in time. A tenant past its quota does not count.
      - alert: SpillgateCriticalWorkRefused
        expr: |
          (
            sum by (job) (rate(spillgate_requests_refused_total{mode="enforce", criticality=~"critical.*", reason!="quota"}[5m]))
            + sum by (job) (rate(spillgate_requests_abandoned_total{mode="enforce", criticality=~"critical.*"}[5m]))
            + sum by (job) (rate(spillgate_requests_finished_total{mode="enforce", criticality=~"critical.*", lane!="subscriptions", outcome=~"late|abandoned|failed|upstream_overloaded"}[5m]))
          ) / sum by (job) (rate(spillgate_requests_offered_total{mode="enforce", criticality=~"critical.*"}[5m])) > 0.01
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: Over 1% of critical work is lost. If that is for load, add capacity, or mark more work as sheddable.

      - alert: SpillgateFalseRefusals
        expr: |
          sum by (job) (rate(spillgate_refusals_false_total{mode="enforce"}[15m]))
            / sum by (job) (rate(spillgate_requests_admitted_total{mode="enforce"}[15m])) > 0.1
          and
          sum by (job) (rate(spillgate_refusals_false_total{mode="enforce"}[15m]))
            / sum by (job) (rate(spillgate_requests_refused_total{mode="enforce"}[15m])) > 0.5
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: Most refusals came while there was room. See why the limit changed, on the status page.

      - alert: SpillgateRetryStorm
        expr: |
          sum by (job) (rate(spillgate_requests_retries_total[5m]))
            / sum by (job) (rate(spillgate_requests_offered_total[5m])) > 0.25
          and sum by (job) (rate(spillgate_requests_retries_total[5m])) > 1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: Over a quarter of requests are retries. Some callers have no retry budget.

      # Where callers state no timeout, it is taken to be 10 s. Put your own in its place.
      - alert: SpillgateLatencyNearTimeout
        expr: |
          histogram_quantile(0.5, sum by (job, lane, le) (rate(spillgate_served_duration_seconds_bucket[5m])))
            > 0.7 * (
              histogram_quantile(0.5, sum by (job, lane, le) (rate(spillgate_caller_timeout_seconds_bucket[5m]))) > 0
              or 10 + 0 * sum by (job, lane) (spillgate_in_flight)
            )
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: The median served request takes over 70% of its caller's timeout, so goodput is about to fall.

      - alert: SpillgateRouteNearCapacity
        expr: |
          avg by (job, route) (spillgate_route_demand > 0) > 0.9
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: This route's bottleneck is over 90% full. Add capacity before it has to refuse.
