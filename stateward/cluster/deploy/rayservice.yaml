# A head without a GPU and two GPU workers, for KubeRay 1.5.1 or later: see docs/deployment.md.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: stateward
spec:
  upgradeStrategy:
    type: None  # by default a second cluster would start beside this one, and be refused the ledger
  serveConfigV2: |
    proxy_location: Disabled  # the gateway listens by itself, on the head node
    applications:
      - name: stateward
        import_path: stateward.cluster.deployments.application:from_config
        route_prefix: null
        args:  # the settings of `stateward up`
          host: 0.0.0.0
          port: 8000
          nodes: 3
          workers: 2
          host_memory: 4GiB
          disk_space: 40GiB
  rayClusterConfig:
    rayVersion: 2.61.0
    authOptions:
      mode: token
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"  # no worker runs here
        object-store-memory: "200000000"
      template:
        metadata:
          labels:
            app: stateward-gateway
        spec:
          terminationGracePeriodSeconds: 180  # more than the image lets Ray take to hand over
          enableServiceLinks: false  # the Service below would set STATEWARD_PORT to a URL
          securityContext: &user
            runAsNonRoot: true
            fsGroup: 1000
          containers:
            - name: head
              image: &image stateward:0.1.0
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: serve, containerPort: 8000}
              env: &settings
                - {name: STATEWARD_DTYPE, value: bfloat16}  # the head would choose by its own CPU
                - {name: STATEWARD_TLS_CA, value: /etc/stateward/tls/ca.crt}
                - {name: STATEWARD_TLS_CERTIFICATE, value: /etc/stateward/tls/tls.crt}
                - {name: STATEWARD_TLS_KEY, value: /etc/stateward/tls/tls.key}
              envFrom: &secrets
                - secretRef:
                    name: stateward
              resources:
                requests: {cpu: "4", memory: 8Gi}
                limits: {memory: 8Gi}
              # Not the gateway's /health: KubeRay deploys the gateway once this pod is ready.
              startupProbe: &starting
                httpGet: &ray {path: /api/healthz, port: 52365}
                periodSeconds: 2
                failureThreshold: 150
              readinessProbe: &ready
                httpGet: *ray
                periodSeconds: 5
                timeoutSeconds: 5
              livenessProbe: &alive
                httpGet: *ray
                periodSeconds: 10
                timeoutSeconds: 5
                failureThreshold: 12
              volumeMounts: &mounts
                - {name: home, mountPath: /var/lib/stateward}
                - {name: tls, mountPath: /etc/stateward/tls, readOnly: true}
          volumes: &volumes
            - name: home  # only caches: the ledger is in PostgreSQL
              emptyDir:
                sizeLimit: 100Gi
            - name: tls
              secret:
                secretName: stateward-tls
                defaultMode: 0440
    workerGroupSpecs:
      - groupName: gpu
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams:
          object-store-memory: "200000000"
        template:
          spec:
            terminationGracePeriodSeconds: 180
            enableServiceLinks: false
            securityContext: *user
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: worker
                image: *image
                env: *settings
                envFrom: *secrets
                resources:
                  limits: {cpu: "8", memory: 32Gi, nvidia.com/gpu: "1"}
                startupProbe: *starting
                readinessProbe: *ready  # KubeRay's own would wait for Serve's proxy, which is off
                livenessProbe: *alive
                volumeMounts: *mounts
            volumes: *volumes
---
# KubeRay's stateward-serve-svc leads to Serve's proxies. This leads to the gateway.
apiVersion: v1
kind: Service
metadata:
  name: stateward
spec:
  selector:
    app: stateward-gateway
  ports:
    - {name: http, port: 8000, targetPort: serve}
