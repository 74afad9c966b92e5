# tokend as a sidecar of a service, with its tokens in a fleet (see fleet.md).
# No cluster has run this example. It needs Kubernetes 1.29 or later, the image
# from "make image" in your registry, and a Secret "tokend-etcd" with ca.crt,
# tls.crt and tls.key: the certificate of fleet.md's role "service". That role
# covers the host names that start with "service_". No pod's own name has an
# underscore, so it covers no other service's pods.
#
# A pod that stops cleanly unregisters itself. One that is killed or lost stays
# registered until "tokend fleet forget service_POD", so give the fleet a lease.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: service
spec:
  replicas: 3
  selector:
    matchLabels: {app: service}
  template:
    metadata:
      labels: {app: service}
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 65532  # lets the service open the socket, and sync read its key
        seccompProfile: {type: RuntimeDefault}

      # These start in order, and stop in reverse after the service has.
      initContainers:
        - name: tokend-join
          image: registry.example.com/tokend:latest
          args:
            - fleet
            - join
            - --etcd=https://etcd.example.com:2379
            - --etcd-cacert=/etc/etcd/ca.crt
            - --etcd-cert=/etc/etcd/tls.crt
            - --etcd-key=/etc/etcd/tls.key
            - --host=service_$(POD)
          env:
            - name: POD
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
          securityContext: &confined
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts: &sync-mounts
            - {name: store, mountPath: /etc/tokend}
            - {name: etcd, mountPath: /etc/etcd, readOnly: true}

        # Do not run "fleet leave" in a preStop hook: the service would go on
        # for a while with tokens that no revocation reaches.
        - name: tokend-sync
          image: registry.example.com/tokend:latest
          args: [sync, --unregister-on-exit]
          restartPolicy: Always
          securityContext: *confined
          volumeMounts: *sync-mounts

        # The daemon cannot write the store, and does not see etcd's key. It asks
        # sync for quotas over a socket beside the store, so both run as one user.
        - name: tokend
          image: registry.example.com/tokend:latest
          restartPolicy: Always
          securityContext: *confined
          startupProbe: &status
            exec: {command: [/usr/bin/tokend, status]}
            timeoutSeconds: 5
          readinessProbe: *status
          volumeMounts:
            - {name: store, mountPath: /etc/tokend, readOnly: true}  # never a subPath
            - {name: socket, mountPath: /run/tokend}
            - {name: state, mountPath: /var/lib/tokend}

      containers:
        # It asks /run/tokend/tokend.sock. Give it a user other than 65532, who
        # could flush the cache.
        - name: service
          image: registry.example.com/service:latest
          securityContext: *confined
          volumeMounts:
            - {name: socket, mountPath: /run/tokend, readOnly: true}

      volumes:
        - {name: store, emptyDir: {}}
        - {name: socket, emptyDir: {}}
        - {name: state, emptyDir: {}}  # its counts reach etcd within a minute, and as it stops
        - name: etcd
          secret: {secretName: tokend-etcd, defaultMode: 0440}
