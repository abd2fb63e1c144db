# Two servers with four L40S each, and one with four RTX PRO 6000. docs/kubernetes.md says what to set up first.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: mixfleet-state
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 10Gi}
---
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: mixfleet
spec:
  # KubeRay's default starts a second cluster beside the first, and switches once Serve says RUNNING. There are no
  # cards for a second, and Serve says so before any engine has started.
  upgradeStrategy:
    type: None

  # KubeRay selects the workers for this Service too. Only the head has a port of this name, so they get no requests.
  serveService:
    spec:
      ports:
        - {name: serve, port: 8000, targetPort: serve}

  # Each checkpoint names its pool, because this is deployed as soon as the head is up, before any worker has joined.
  serveConfigV2: |
    proxy_location: Disabled
    applications:
      - name: gateway
        import_path: mixfleet:gateway
        args:
          host: 0.0.0.0
          port: 8000
          keys: /etc/mixfleet/keys.yaml
      - name: chat
        route_prefix: null
        import_path: mixfleet:model
        args:
          name: chat
          checkpoints:
            - source: nvidia/Llama-3.1-8B-Instruct-NVFP4
              pool: blackwell-rtx-pro-6000
            - source: nvidia/Llama-3.1-8B-Instruct-FP8
              pool: ada-l40s
          context: 16384
        deployments:
          - name: model
            user_config:
              replicas: {min: 2, max: 12}
              slo: {ttft_ms: 2000, tpot_ms: 50}

  rayClusterConfig:
    rayVersion: 2.61.0
    authOptions:
      mode: token

    headGroupSpec:
      rayStartParams:
        num-gpus: "0"
        object-store-memory: "1000000000"
        disable-usage-stats: "true"
      template:
        spec:
          securityContext:
            fsGroup: 10001
          containers:
            - name: head
              image: &image mixfleet:0.2.0
              # KubeRay appends `ray start`. A head asks the cloud metadata addresses unless this file exists.
              args:
                - echo '{}' > ~/ray_bootstrap_config.yaml || exit
              env:
                - {name: MIXFLEET_HOME, value: /var/lib/mixfleet}
                - {name: RAY_USAGE_STATS_REPORT_URL, value: ""}
                - {name: NVIDIA_VISIBLE_DEVICES, value: void}
                - &hub-token
                  name: HF_TOKEN
                  valueFrom:
                    secretKeyRef: {name: mixfleet-hub, key: token, optional: true}
              ports:
                - {name: serve, containerPort: 8000}
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
              resources:
                limits: {cpu: "4", memory: 16Gi}
              securityContext: &unprivileged
                runAsNonRoot: true
                allowPrivilegeEscalation: false
                capabilities: {drop: [ALL]}
              volumeMounts:
                - {name: state, mountPath: /var/lib/mixfleet}
                # The whole folder, since a file mounted with subPath would not follow the Secret.
                - {name: keys, mountPath: /etc/mixfleet, readOnly: true}
          volumes:
            - name: state
              persistentVolumeClaim: {claimName: mixfleet-state}
            - name: keys
              secret: {secretName: mixfleet-keys}

    # One group for each pool, and one pod for each server.
    workerGroupSpecs:
      - groupName: ada-l40s
        replicas: 2
        minReplicas: 0
        maxReplicas: 2
        rayStartParams:
          resources: '''{"pool:ada-l40s": 4}'''
          object-store-memory: "1000000000"
        template:
          spec:
            nodeSelector:
              nvidia.com/gpu.product: NVIDIA-L40S
            tolerations:
              - &gpu-taint {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            # This gives the pod a first process that reaps what a killed engine leaves.
            shareProcessNamespace: true
            # The kubelet makes the cache's folder as root, and fsGroup does not apply to a host's folder.
            initContainers: &own-cache
              - name: own-cache
                image: *image
                command: [chown, "10001:10001", /home/mixfleet/.cache]
                securityContext: {runAsUser: 0}
                volumeMounts: &cache-mount
                  - {name: cache, mountPath: /home/mixfleet/.cache}
            containers:
              - name: worker
                image: *image
                # KubeRay appends `ray start`, which only `exit` can keep from running.
                args: &join
                  - exports=$(mixfleet env --node --name "$NODE_NAME" --pool "$POOL") || exit; eval "$exports"
                env: &worker-env
                  - name: NODE_NAME
                    valueFrom:
                      fieldRef: {fieldPath: spec.nodeName}
                  - name: POOL
                    valueFrom:
                      fieldRef: {fieldPath: "metadata.labels['ray.io/group']"}
                  - *hub-token
                # KubeRay's own probe waits for Serve's proxy.
                readinessProbe: &ray-is-up
                  httpGet: {path: /api/healthz, port: 52365}
                  periodSeconds: 5
                  timeoutSeconds: 5
                resources:
                  limits: {cpu: "24", memory: 128Gi, nvidia.com/gpu: "4"}
                securityContext: *unprivileged
                volumeMounts: *cache-mount
            volumes: &cache
              - name: cache
                hostPath: {path: /var/cache/mixfleet, type: DirectoryOrCreate}

      - groupName: blackwell-rtx-pro-6000
        replicas: 1
        minReplicas: 0
        maxReplicas: 1
        rayStartParams:
          resources: '''{"pool:blackwell-rtx-pro-6000": 4}'''
          object-store-memory: "1000000000"
        template:
          spec:
            nodeSelector:
              nvidia.com/gpu.product: NVIDIA-RTX-PRO-6000-Blackwell-Server-Edition
            tolerations: &blackwell-taints
              - *gpu-taint
              - {key: mixfleet/generation, operator: Equal, value: blackwell, effect: NoSchedule}
            shareProcessNamespace: true
            initContainers: *own-cache
            containers:
              - name: worker
                image: *image
                args: *join
                env: *worker-env
                readinessProbe: *ray-is-up
                resources:
                  limits: {cpu: "24", memory: 192Gi, nvidia.com/gpu: "4"}
                securityContext: *unprivileged
                volumeMounts: *cache-mount
            volumes: *cache

      # An example, with no pods: one RTX PRO 6000 cut into four slices, under the `mixed` MIG strategy.
      - groupName: blackwell-rtx-pro-6000-mig-1g-24gb
        replicas: 0
        minReplicas: 0
        maxReplicas: 1
        rayStartParams:
          resources: '''{"pool:blackwell-rtx-pro-6000-mig-1g-24gb": 4}'''
          object-store-memory: "1000000000"
        template:
          spec:
            nodeSelector:
              nvidia.com/gpu.product: NVIDIA-RTX-PRO-6000-Blackwell-Server-Edition
              nvidia.com/mig.strategy: mixed
            tolerations: *blackwell-taints
            shareProcessNamespace: true
            initContainers: *own-cache
            containers:
              - name: worker
                image: *image
                args: *join
                env: *worker-env
                readinessProbe: *ray-is-up
                resources:
                  limits: {cpu: "8", memory: 64Gi, nvidia.com/mig-1g.24gb: "4"}
                securityContext: *unprivileged
                volumeMounts: *cache-mount
            volumes: *cache
