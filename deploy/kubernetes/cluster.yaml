# A scheduler and its workers, for the Dask operator (https://kubernetes.dask.org).
# Replace the image, here and in cronjob.yaml, with one built from deploy/Dockerfile.
# The Secret sepdask-storage holds the store's variables, such as AWS_ACCESS_KEY_ID.
apiVersion: kubernetes.dask.org/v1
kind: DaskCluster
metadata:
  name: sepdask
spec:
  worker:
    replicas: 16
    spec:
      automountServiceAccountToken: false
      securityContext: &pod
        runAsNonRoot: true
        runAsUser: 1000
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: worker
          image: registry.example.org/sepdask:0.1.0
          # The operator sets DASK_SCHEDULER_ADDRESS and DASK_WORKER_NAME.
          args: [dask, worker, --name, $(DASK_WORKER_NAME), --nthreads, "1", --memory-limit, 2GiB]
          env:
            # Tasks leave nothing to spill, so a worker that paused would never resume.
            - {name: DASK_DISTRIBUTED__WORKER__MEMORY__PAUSE, value: "False"}
          envFrom:
            - secretRef: {name: sepdask-storage}
          resources:
            requests: {cpu: "1", memory: 2304Mi}
            limits: {memory: 2304Mi}
          securityContext: &container
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts: &mounts
            - {name: tmp, mountPath: /tmp}
      volumes: &volumes
        - {name: tmp, emptyDir: {}}
  scheduler:
    spec:
      automountServiceAccountToken: false
      securityContext: *pod
      containers:
        - name: scheduler
          image: registry.example.org/sepdask:0.1.0
          args: [dask, scheduler]
          ports:
            - {name: tcp-comm, containerPort: 8786, protocol: TCP}
            - {name: http-dashboard, containerPort: 8787, protocol: TCP}
          readinessProbe:
            httpGet: {port: http-dashboard, path: /health}
          resources:
            requests: {cpu: "1", memory: 2Gi}
            limits: {memory: 2Gi}
          securityContext: *container
          volumeMounts: *mounts
      volumes: *volumes
    service:
      type: ClusterIP
      selector:
        dask.org/cluster-name: sepdask
        dask.org/component: scheduler
      ports:
        - {name: tcp-comm, port: 8786, targetPort: tcp-comm, protocol: TCP}
        - {name: http-dashboard, port: 8787, targetPort: http-dashboard, protocol: TCP}
---
# Whoever reaches a scheduler or a worker can run code on it, so only these pods may.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: sepdask
spec:
  podSelector:
    matchLabels: {dask.org/cluster-name: sepdask}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {dask.org/cluster-name: sepdask}
        - podSelector:
            matchLabels: {app.kubernetes.io/name: sepdask}
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: dask-operator}
