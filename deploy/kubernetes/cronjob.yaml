# Every night, segment what is new or unfinished, on the cluster of cluster.yaml.
apiVersion: v1
kind: ConfigMap
metadata:
  name: sepdask-job
data:
  job.toml: |
    version = 1
    inputs = ["s3://bucket/raw/*.ome.zarr"]

    [cluster]
    kind = "scheduler"
    scheduler = "tcp://sepdask-scheduler:8786"

    [[steps]]
    run = "segment"
    model = "s3://bucket/models/vessels.model"
    out = "s3://bucket/vessels/{name}.ome.zarr"
---
apiVersion: batch/v1
kind: CronJob
metadata:
  name: sepdask
spec:
  schedule: "0 2 * * *"
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      backoffLimit: 2
      podFailurePolicy:
        rules:
          # Stopped, as by an eviction: a new pod resumes the job, and this is not counted.
          - action: Ignore
            onExitCodes: {containerName: sepdask, operator: In, values: [75]}
          - action: Ignore
            onPodConditions:
              - {type: DisruptionTarget, status: "True"}
      template:
        metadata:
          labels: {app.kubernetes.io/name: sepdask}
        spec:
          restartPolicy: Never
          automountServiceAccountToken: false
          securityContext:
            runAsNonRoot: true
            runAsUser: 1000
            seccompProfile: {type: RuntimeDefault}
          containers:
            - name: sepdask
              image: registry.example.org/sepdask:0.1.0
              args: [sepdask, run, /job/job.toml]
              envFrom:
                - secretRef: {name: sepdask-storage}
              resources:
                requests: {cpu: "1", memory: 2Gi}
                limits: {memory: 2Gi}
              securityContext:
                allowPrivilegeEscalation: false
                readOnlyRootFilesystem: true
                capabilities: {drop: [ALL]}
              volumeMounts:
                - {name: job, mountPath: /job, readOnly: true}
                - {name: tmp, mountPath: /tmp}
          volumes:
            - {name: job, configMap: {name: sepdask-job}}
            - {name: tmp, emptyDir: {}}
