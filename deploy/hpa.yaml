# Scales on demand over capacity. It needs prometheus-adapter, with this rule in the adapter's config:
#
#   - seriesQuery: spillgate_demand{namespace!="", pod!=""}
#     resources: {template: <<.Resource>>}
#     metricsQuery: sum by (<<.GroupBy>>) (spillgate_demand{<<.LabelMatchers>>}) / sum by (<<.GroupBy>>) (spillgate_processes{<<.LabelMatchers>>})
#
# Demand is 0 in a pod that does not know its capacity yet. The HPA takes the higher of its metrics, so CPU covers that.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: my-service
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: my-service}
  minReplicas: 2
  maxReplicas: 20
  metrics:
    - type: Pods
      pods:
        metric: {name: spillgate_demand}
        target: {type: AverageValue, averageValue: 700m}
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: 70}
  behavior:
    scaleDown:
      stabilizationWindowSeconds: 600
