# Has kube-apiserver ask tokend about tokens, which need the scope "kubernetes".
# Run tokend with --listen 127.0.0.1:9470, and give kube-apiserver:
#   --authentication-token-webhook-config-file=/etc/kubernetes/kube-webhook.yaml
#   --authentication-token-webhook-cache-ttl=0s
apiVersion: v1
kind: Config
clusters:
  - name: tokend
    cluster: {server: "http://127.0.0.1:9470/v1/tokenreview/kubernetes"}
contexts:
  - name: tokend
    context: {cluster: tokend}
current-context: tokend
