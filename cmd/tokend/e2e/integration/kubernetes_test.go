//go:build integration

package integration

import (
	"io"
	"net"
	"net/http"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/tokend/tokend/cmd/tokend/e2e/etcdrig"
	"github.com/tokend/tokend/cmd/tokend/e2e/rig"
)

// An apiServer is a kube-apiserver on loopback.
type apiServer struct {
	t      *testing.T
	url    string
	client *http.Client
}

// kubeRoot is the token of the cluster's administrator, which kube-apiserver checks itself.
const kubeRoot = "cluster-administrator"

// startAPIServer runs kube-apiserver with the example's file, and the flags that its comment gives.
func (s sandbox) startAPIServer(listen string) apiServer {
	s.T.Helper()
	etcd, err := etcdrig.Start(s.Dir, 1, nil)
	must(s.T, err)
	s.T.Cleanup(etcd.Kill)

	webhook := example(s.T, "kube-webhook.yaml", docListen, listen, "/etc/kubernetes", s.Dir)
	s.WriteFile("kube-webhook.yaml", webhook)
	address := freePort(s.T)
	_, port, err := net.SplitHostPort(address)
	must(s.T, err)
	trust := s.writeCertificate()
	s.start(s.command("kube-apiserver", append(regexp.MustCompile(`--authentication\S+`).FindAllString(webhook, -1),
		"--bind-address=127.0.0.1", "--advertise-address=127.0.0.1", "--secure-port="+port,
		"--endpoint-reconciler-type=none", "--service-cluster-ip-range=10.0.0.0/24",
		"--etcd-servers="+etcd.URLs(), "--authorization-mode=RBAC",
		"--tls-cert-file="+s.certPath(), "--tls-private-key-file="+s.keyPath(),
		"--service-account-key-file="+s.certPath(), "--service-account-signing-key-file="+s.keyPath(),
		"--service-account-issuer=https://"+address,
		"--token-auth-file="+s.WriteFile("root.csv", kubeRoot+",root,root,system:masters"),
	)...), endpoint{"tcp", address})

	k := apiServer{s.T, "https://" + address, &http.Client{Transport: &http.Transport{TLSClientConfig: trust}}}
	s.T.Cleanup(k.client.CloseIdleConnections)
	rig.Eventually(s.T, "kube-apiserver is ready", func() bool { return k.call(kubeRoot, "/readyz", "").status == 200 })
	return k
}

// call sends a GET, or a POST if there is a body in YAML.
func (k apiServer) call(token, path, yaml string) response {
	k.t.Helper()
	request, err := http.NewRequestWithContext(k.t.Context(), "GET", k.url+path, strings.NewReader(yaml))
	must(k.t, err)
	if yaml != "" {
		request.Method = "POST"
	}
	request.Header = http.Header{"Authorization": {"Bearer " + token}, "Content-Type": {"application/yaml"}}
	reply, err := k.client.Do(request)
	must(k.t, err)
	defer reply.Body.Close()
	body, err := io.ReadAll(reply.Body)
	must(k.t, err)
	return response{reply.StatusCode, reply.Header, string(body)}
}

func TestKubeAPIServer(t *testing.T) {
	t.Parallel() // it waits for kube-apiserver's cache
	s := newSandbox(t)
	ann, bob := s.Must("create", "ann", "--scope", "kubernetes,view"), s.Must("create", "bob", "--scope", "kubernetes")
	unused, web := s.Must("create", "unused", "--scope", "kubernetes,view"), s.Must("create", "web", "--scope", "view")
	daemon, listen := s.serveTCP()
	k := s.startAPIServer(listen)

	const pods, roles = "/api/v1/pods", "/apis/rbac.authorization.k8s.io/v1/"
	k.call(ann, pods, "").want(t, 403)
	role, binding, _ := strings.Cut(example(t, "kube-role.yaml"), "---\n")
	k.call(kubeRoot, roles+"clusterroles", role).want(t, 201)
	k.call(kubeRoot, roles+"clusterrolebindings", binding).want(t, 201)
	rig.Eventually(t, "the role is bound", func() bool { return k.call(ann, pods, "").status == 200 })

	if body := k.call(bob, pods, "").want(t, 403).body; !strings.Contains(body, `User \"tokend:bob\" cannot list`) {
		t.Errorf("without the role's scope: %s", body)
	}
	k.call(s.Must("generate"), pods, "").want(t, 401)
	k.call(web, pods, "").want(t, 401)

	// A refusal is not cached, but an acceptance is for ten seconds, whatever the flags say.
	s.Must("set", "web", "--scope", "kubernetes,view")
	k.call(web, pods, "").want(t, 200)
	accepted := time.Now()
	s.Must("delete", "web")
	rig.Eventually(t, "the revoked token is refused", func() bool {
		asked := time.Since(accepted)
		status := k.call(web, pods, "").status
		if status == 200 && asked > 10*time.Second {
			t.Fatalf("a revoked token was still accepted after %v", asked)
		}
		time.Sleep(100 * time.Millisecond)
		return status == 401
	})
	t.Log("the revoked token was refused after", time.Since(accepted))

	must(t, daemon.Stop())
	k.call(unused, pods, "").want(t, 401)
	if logs := s.logs(); strings.Contains(logs, web) || strings.Contains(logs, unused) {
		t.Errorf("a token is in the logs:\n%s", logs)
	}
}
