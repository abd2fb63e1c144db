# Prometheus alert rules. Every gateway reports the whole fleet, so series are taken by `max`, not added up.
groups:
  - name: mixfleet
    rules:
      - alert: MixfleetReplicaDegraded
        expr: max by (model, pool) (mixfleet_replicas_degraded) > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} runs slowly on {{ $labels.pool }}. `mixfleet status` says what changed."
      - alert: MixfleetReplicasMissing
        expr: max by (model, pool) (mixfleet_replicas_wanted - mixfleet_replicas_ready) > 0
        for: 20m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} has fewer replicas on {{ $labels.pool }} than it should."
      - alert: MixfleetMissingLimits
        expr: >-
          1 - (sum by (model) (rate(mixfleet_requests_total{result="good"}[5m]))
            or 0 * sum by (model) (rate(mixfleet_requests_total[5m])))
          / sum by (model) (rate(mixfleet_requests_total{result=~"good|late|failed"}[5m])) > 0.05
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "More than 5% of {{ $labels.model }}'s requests are late or fail."
      - alert: MixfleetProblem
        expr: max(mixfleet_problems) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "`mixfleet status` reports a problem."
      - alert: MixfleetCardHot
        expr: max by (host, card) (mixfleet_card_temperature_celsius) > 85
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Card {{ $labels.card }} on {{ $labels.host }} is above 85 °C."
      - alert: MixfleetSilent
        expr: absent(mixfleet_problems)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "No gateway gives metrics, or the planner is down."
