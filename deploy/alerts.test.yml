# Each alert has a case in which it fires, and one in which it does not.
rule_files: [alerts.yml]
tests:
  - interval: 1m
    input_series:
      - series: 'spillgate_requests_offered_total{job="a", mode="enforce", criticality="critical"}'
        values: 0+6000x40
      - series: 'spillgate_requests_refused_total{job="a", mode="enforce", criticality="critical", reason="overload"}'
        values: 0+600x40
      - series: 'spillgate_requests_abandoned_total{job="a", mode="enforce", criticality="critical"}'
        values: 0+0x40
      - series: 'spillgate_requests_finished_total{job="a", mode="enforce", criticality="critical", outcome="late"}'
        values: 0+0x40
    alert_rule_test:
      - eval_time: 35m
        alertname: SpillgateCriticalWorkRefused
        exp_alerts:
          - exp_labels: {job: a, severity: critical}
            exp_annotations:
              summary: Over 1% of critical work is lost. If that is for load, add capacity, or mark more work as sheddable.
  # None of the three would be enough alone, nor any two.
  - interval: 1m
    input_series:
      - series: 'spillgate_requests_offered_total{job="a", mode="enforce", criticality="critical"}'
        values: 0+6000x40
      - series: 'spillgate_requests_refused_total{job="a", mode="enforce", criticality="critical", reason="overload"}'
        values: 0+0x40
      - series: 'spillgate_requests_abandoned_total{job="a", mode="enforce", criticality="critical"}'
        values: 0+25x40
      - series: 'spillgate_requests_finished_total{job="a", mode="enforce", criticality="critical", outcome="late"}'
        values: 0+25x40
      - series: 'spillgate_requests_refused_total{job="a", mode="enforce", criticality="critical", reason="expired"}'
        values: 0+25x40
    alert_rule_test:
      - eval_time: 35m
        alertname: SpillgateCriticalWorkRefused
        exp_alerts:
          - exp_labels: {job: a, severity: critical}
            exp_annotations:
              summary: Over 1% of critical work is lost. If that is for load, add capacity, or mark more work as sheddable.
  - interval: 1m
    input_series:
      - series: 'spillgate_requests_offered_total{job="a", mode="enforce", criticality="critical"}'
        values: 0+6000x40
      - series: 'spillgate_requests_refused_total{job="a", mode="enforce", criticality="critical", reason="overload"}'
        values: 0+0x40
      - series: 'spillgate_requests_abandoned_total{job="a", mode="enforce", criticality="critical"}'
        values: 0+0x40
      - series: 'spillgate_requests_finished_total{job="a", mode="enforce", criticality="critical", outcome="late"}'
        values: 0+0x40
      - series: 'spillgate_requests_refused_total{job="a", mode="enforce", criticality="sheddable", reason="overload"}'
        values: 0+600x40
      - series: 'spillgate_requests_refused_total{job="a", mode="enforce", criticality="critical", reason="quota"}'
        values: 0+600x40
      - series: 'spillgate_requests_finished_total{job="a", mode="enforce", criticality="critical", outcome="stopped"}'
        values: 0+600x40
    alert_rule_test:
      - eval_time: 35m
        alertname: SpillgateCriticalWorkRefused
        exp_alerts: []
  - interval: 1m
    input_series:
      - series: 'spillgate_requests_admitted_total{job="a", mode="enforce"}'
        values: 0+3000x40
      - series: 'spillgate_refusals_false_total{job="a", mode="enforce"}'
        values: 0+900x40
      - series: 'spillgate_requests_refused_total{job="a", mode="enforce", criticality="critical", reason="overload"}'
        values: 0+1000x40
    alert_rule_test:
      - eval_time: 35m
        alertname: SpillgateFalseRefusals
        exp_alerts:
          - exp_labels: {job: a, severity: warning}
            exp_annotations:
              summary: Most refusals came while there was room. See why the limit changed, on the status page.
  - interval: 1m
    input_series:
      - series: 'spillgate_requests_admitted_total{job="a", mode="enforce"}'
        values: 0+3000x40
      - series: 'spillgate_refusals_false_total{job="a", mode="enforce"}'
        values: 0+900x40
      - series: 'spillgate_requests_refused_total{job="a", mode="enforce", criticality="critical", reason="overload"}'
        values: 0+9000x40
    alert_rule_test:
      - eval_time: 35m
        alertname: SpillgateFalseRefusals
        exp_alerts: []
  - interval: 1m
    input_series:
      - series: 'spillgate_requests_offered_total{job="a", mode="enforce", criticality="critical"}'
        values: 0+6000x40
      - series: 'spillgate_requests_retries_total{job="a", mode="enforce"}'
        values: 0+3000x40
    alert_rule_test:
      - eval_time: 35m
        alertname: SpillgateRetryStorm
        exp_alerts:
          - exp_labels: {job: a, severity: warning}
            exp_annotations:
              summary: Over a quarter of requests are retries. Some callers have no retry budget.
  - interval: 1m
    input_series:
      - series: 'spillgate_requests_offered_total{job="a", mode="enforce", criticality="critical"}'
        values: 0+6000x40
      - series: 'spillgate_requests_retries_total{job="a", mode="enforce"}'
        values: 0+600x40
    alert_rule_test:
      - eval_time: 35m
        alertname: SpillgateRetryStorm
        exp_alerts: []
  - interval: 1m
    input_series:
      - series: 'spillgate_served_duration_seconds_bucket{job="a", lane="x", le="1.5"}'
        values: 0+0x40
      - series: 'spillgate_served_duration_seconds_bucket{job="a", lane="x", le="2.0"}'
        values: 0+60x40
      - series: 'spillgate_served_duration_seconds_bucket{job="a", lane="x", le="+Inf"}'
        values: 0+60x40
      - series: 'spillgate_in_flight{job="a", lane="x"}'
        values: 0+0x40
      - series: 'spillgate_caller_timeout_seconds_bucket{job="a", lane="x", le="1.5"}'
        values: 0+0x40
      - series: 'spillgate_caller_timeout_seconds_bucket{job="a", lane="x", le="2.0"}'
        values: 0+60x40
      - series: 'spillgate_caller_timeout_seconds_bucket{job="a", lane="x", le="+Inf"}'
        values: 0+60x40
    alert_rule_test:
      - eval_time: 35m
        alertname: SpillgateLatencyNearTimeout
        exp_alerts:
          - exp_labels: {job: a, lane: x, severity: warning}
            exp_annotations:
              summary: The median served request takes over 70% of its caller's timeout, so goodput is about to fall.
  - interval: 1m
    input_series:
      - series: 'spillgate_served_duration_seconds_bucket{job="a", lane="x", le="1.5"}'
        values: 0+0x40
      - series: 'spillgate_served_duration_seconds_bucket{job="a", lane="x", le="2.0"}'
        values: 0+60x40
      - series: 'spillgate_served_duration_seconds_bucket{job="a", lane="x", le="+Inf"}'
        values: 0+60x40
      - series: 'spillgate_in_flight{job="a", lane="x"}'
        values: 0+0x40
    alert_rule_test:
      - eval_time: 35m
        alertname: SpillgateLatencyNearTimeout
        exp_alerts: []
  - interval: 1m
    input_series:
      - series: 'spillgate_route_demand{job="a", route="full"}'
        values: 0.95+0x40
      - series: 'spillgate_route_demand{job="a", route="roomy"}'
        values: 0.7+0x40
    alert_rule_test:
      - eval_time: 35m
        alertname: SpillgateRouteNearCapacity
        exp_alerts:
          - exp_labels: {job: a, route: full, severity: warning}
            exp_annotations:
              summary: This route's bottleneck is over 90% full. Add capacity before it has to refuse.
