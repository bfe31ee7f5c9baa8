# Four hosts as an indexed Job, which needs no operator. It expects the image of Containerfile, a volume
# claim `train-runs` that all pods can write, and a token:
#
#   kubectl create secret generic train --from-literal=token="$(head -c 24 /dev/urandom | base64)"
#   kubectl apply -f kubernetes.yaml

# Gives the first pod the name train-0.train.
apiVersion: v1
kind: Service
metadata:
  name: train
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    app: train
---
# The store, Gloo and NCCL trust their network, so only this job's pods may connect.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: train
spec:
  podSelector:
    matchLabels:
      app: train
  ingress:
    - from:
        - podSelector:
            matchLabels:
              app: train
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completionMode: Indexed
  completions: 4
  parallelism: 4
  # The others wait for a pod that is replaced. The loss of the first ends all four, and each counts.
  backoffLimit: 40
  template:
    metadata:
      labels:
        app: train
    spec:
      subdomain: train
      restartPolicy: Never
      terminationGracePeriodSeconds: 120
      securityContext:
        fsGroup: 1000
      containers:
        - name: train
          image: train
          args:
            - --nnodes=4
            - --nproc-per-node=2
            - --master-addr=train-0.train
            - --run-dir=/runs/train
            - --shutdown-timeout=110
            - train.py
          env:
            - name: INSTEP_NODE_RANK
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
            - name: INSTEP_TOKEN
              valueFrom:
                secretKeyRef:
                  name: train
                  key: token
          resources:
            requests:
              cpu: "2"
              memory: 4Gi
          volumeMounts:
            - name: runs
              mountPath: /runs
      volumes:
        - name: runs
          persistentVolumeClaim:
            claimName: train-runs
