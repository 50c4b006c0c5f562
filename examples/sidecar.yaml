# A service with Lockstead beside it. Build the image from the project's Dockerfile.
apiVersion: v1
kind: ConfigMap
metadata:
  name: catalog-storage
data:
  lockstead.toml: |
    [services.catalog]
    token_env = "CATALOG_TOKEN"

    [services.catalog.collections.datasets]
    indexes = [{ name = "by_team", fields = ["team"] }]
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: catalog
spec:
  replicas: 3
  selector:
    matchLabels: { app: catalog }
  template:
    metadata:
      labels: { app: catalog }
    spec:
      initContainers:
        # With this restart policy it is a sidecar: it starts before the service, and stops after it.
        - name: lockstead
          restartPolicy: Always
          image: registry.example/lockstead:0.1.0
          command: [lockstead, --manifest, /etc/lockstead/lockstead.toml, serve]
          env:
            - name: LOCKSTEAD_STORE
              valueFrom:
                secretKeyRef: { name: catalog, key: store-url }
            - name: CATALOG_TOKEN
              valueFrom:
                secretKeyRef: { name: catalog, key: token }
          # It listens only on the pod's loopback, which the kubelet's own HTTP probes do not reach.
          startupProbe:
            exec:
              command: [curl, --fail, --silent, "http://127.0.0.1:7070/readyz"]
            periodSeconds: 2
            timeoutSeconds: 3
            failureThreshold: 150
          resources:
            requests: { cpu: 50m, memory: 64Mi }
            limits: { memory: 1Gi } # As --max-memory is by default.
          securityContext:
            runAsNonRoot: true
            runAsUser: 65532
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
          volumeMounts:
            - { name: storage, mountPath: /etc/lockstead, readOnly: true }
      containers:
        - name: catalog
          image: registry.example/catalog:1.0.0
          env:
            - name: CATALOG_TOKEN
              valueFrom:
                secretKeyRef: { name: catalog, key: token }
      volumes:
        - name: storage
          configMap: { name: catalog-storage }
