# Three nodes with TLS and a login, for Kubernetes 1.31 or later. Push the image of deploy/Dockerfile, put its name
# below, and then, here for the namespace "default":
#
#   all=millrace-clients.default.svc
#   millrace tls create 1=millrace-1.millrace.default.svc,$all 2=millrace-2.millrace.default.svc,$all 3=millrace-3.millrace.default.svc,$all
#   (umask 077; head -c 24 /dev/urandom | base64 > tls/admin-password)
#   kubectl create secret generic millrace $(printf -- '--from-file=%s ' tls/ca.pem tls/node-*.pem tls/admin-password)
#   kubectl apply --filename deploy/kubernetes.yaml
#
# Clients in the cluster connect to millrace-clients.default.svc. A pod mounts its own certificate and key alone, and
# Kubernetes does not update such mounts. So after renewing them in the Secret, run
# `kubectl rollout restart statefulset millrace`.

apiVersion: v1
kind: Service
metadata:
  name: millrace
spec:
  clusterIP: None
  # Nodes must find each other in order to become ready.
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/name: millrace}
  ports:
    - {name: peer, port: 7500}
---
apiVersion: v1
kind: Service
metadata:
  name: millrace-clients
spec:
  # A login to the console holds on one node.
  sessionAffinity: ClientIP
  selector: {app.kubernetes.io/name: millrace}
  ports:
    - {name: grpc, port: 7400}
    - {name: http, port: 7600}
    - {name: kafka, port: 9092}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: millrace
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: millrace}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: millrace
spec:
  serviceName: millrace
  replicas: 3
  ordinals: {start: 1}
  # No node is ready until all three have founded the cluster.
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app.kubernetes.io/name: millrace}
  template:
    metadata:
      labels: {app.kubernetes.io/name: millrace}
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 60
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels: {app.kubernetes.io/name: millrace}
      containers:
        - name: millrace
          image: millrace:0.1.0
          env:
            - name: INDEX
              valueFrom:
                fieldRef: {fieldPath: "metadata.labels['apps.kubernetes.io/pod-index']"}
            - name: NAMESPACE
              valueFrom:
                fieldRef: {fieldPath: metadata.namespace}
            - {name: DOMAIN, value: millrace.$(NAMESPACE).svc}
          args:
            - serve
            - --node-id=$(INDEX)
            - --peers=1=millrace-1.$(DOMAIN):7500,2=millrace-2.$(DOMAIN):7500,3=millrace-3.$(DOMAIN):7500
            - --listen=0.0.0.0:7400
            - --peer-listen=0.0.0.0:7500
            - --http-listen=0.0.0.0:7600
            - --kafka-listen=0.0.0.0:9092
            - --kafka-advertise=millrace-$(INDEX).$(DOMAIN):9092
            - --set=tls.cert.file=/identity/cert.pem
            - --set=tls.key.file=/identity/key.pem
            - --set=tls.ca.file=/secrets/ca.pem
            - --set=auth.admin.password.file=/secrets/admin-password
            - --set=log.format=json
            # Kubernetes starts a container again whenever it exits.
            - --set=idle.after.decommission=true
          ports:
            - {name: grpc, containerPort: 7400}
            - {name: peer, containerPort: 7500}
            - {name: http, containerPort: 7600}
            - {name: kafka, containerPort: 9092}
          # A node answers only once it has opened its folder, which after a crash can take a while.
          startupProbe:
            httpGet: {scheme: HTTPS, port: http, path: /healthz}
            periodSeconds: 2
            failureThreshold: 900
          livenessProbe:
            httpGet: {scheme: HTTPS, port: http, path: /healthz}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {scheme: HTTPS, port: http, path: /readyz}
            periodSeconds: 5
            timeoutSeconds: 5
          resources:
            requests: {cpu: "1", memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: secrets, mountPath: /secrets, readOnly: true}
            - {name: identities, mountPath: /identity/cert.pem, subPathExpr: node-$(INDEX).pem, readOnly: true}
            - {name: identities, mountPath: /identity/key.pem, subPathExpr: node-$(INDEX)-key.pem, readOnly: true}
      volumes:
        - name: secrets
          secret:
            secretName: millrace
            defaultMode: 0440
            items:
              - {key: ca.pem, path: ca.pem}
              - {key: admin-password, path: admin-password}
        - name: identities
          secret: {secretName: millrace, defaultMode: 0440}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 100Gi}
