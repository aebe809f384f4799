# Scales on demand over capacity. The query gives the pods' worth of demand, taking pods that do not know their
# capacity yet to be like those that do. KEDA divides it by the threshold.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: my-service
spec:
  scaleTargetRef: {name: my-service}
  minReplicaCount: 2
  maxReplicaCount: 20
  triggers:
    - type: prometheus
      metadata:
        serverAddress: http://prometheus.monitoring:9090
        threshold: "0.7"
        query: sum(spillgate_demand{job="my-service"}) / (sum(spillgate_capacity_known{job="my-service"}) > 0) * count(spillgate_processes{job="my-service"} > 0)
    - type: cpu
      metricType: Utilization
      metadata: {value: "70"}
