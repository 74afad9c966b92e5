// Package etcdrig runs real etcd members on loopback, for the fleet's tests and
// benchmark.
package etcdrig

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"

	"github.com/tokend/tokend/cmd/tokend/e2e/rig"
)

// Tool builds "etcd" or "etcdctl" into Go's cache, and returns its path. The
// working directory must be inside tokend's module.
func Tool(name string) (string, error) {
	cmd := exec.Command("sh", "-c", `go tool -C "$(go list -m -f '{{.Dir}}')/cmd/tokend/e2e/etcd" -n "$1"`, "sh", name)
	cmd.Env, cmd.Stderr = append(os.Environ(), "CGO_ENABLED=0"), os.Stderr
	path, err := cmd.Output()
	if err != nil {
		return "", fmt.Errorf("building %s: %w", name, err)
	}
	return strings.TrimSpace(string(path)), nil
}

// Listen picks a loopback address of its own, so that the port stays free for a
// server that takes it over, or that restarts.
func Listen() (net.Listener, error) {
	return net.Listen("tcp", fmt.Sprintf("127.%d.%d.%d:0", 1+rand.N(250), rand.N(250), 1+rand.N(250)))
}

// FreeAddress returns a loopback address that nothing listens on.
func FreeAddress() (string, error) {
	l, err := Listen()
	if err != nil {
		return "", err
	}
	return l.Addr().String(), l.Close()
}

// A Member is one etcd server. It keeps its addresses and data when it restarts.
type Member struct {
	*rig.Process
	Address     string // for clients
	PeerAddress string
	DataDir     string
	command     []string
}

// A Cluster is its members.
type Cluster []*Member

// Start runs a cluster with its data under dir, and returns once it has a
// leader. route, unless it is nil, gives the address by which the other members
// reach one that listens at peerAddress.
func Start(dir string, size int, route func(peerAddress string) string, flags ...string) (Cluster, error) {
	binary, err := Tool("etcd")
	if err != nil {
		return nil, err
	}
	var cluster Cluster
	var peers []string
	for i := range size {
		name := fmt.Sprint("etcd", i)
		m := &Member{DataDir: filepath.Join(dir, name)}
		var peerErr error
		m.Address, err = FreeAddress()
		m.PeerAddress, peerErr = FreeAddress()
		if err := errors.Join(err, peerErr); err != nil {
			return nil, err
		}
		advertised := m.PeerAddress
		if route != nil {
			advertised = route(m.PeerAddress)
		}
		// The election timeout is generous, for a machine that is busy with other tests.
		m.command = append([]string{
			binary, "--name=" + name, "--data-dir=" + m.DataDir, "--log-level=warn", "--heartbeat-interval=200", "--election-timeout=2000",
			"--listen-client-urls=http://" + m.Address, "--advertise-client-urls=http://" + m.Address,
			"--listen-peer-urls=http://" + m.PeerAddress, "--initial-advertise-peer-urls=http://" + advertised,
		}, flags...)
		cluster, peers = append(cluster, m), append(peers, name+"=http://"+advertised)
	}
	for _, m := range cluster {
		m.command = append(m.command, "--initial-cluster="+strings.Join(peers, ","))
		if err == nil {
			err = m.Start()
		}
	}
	if err == nil {
		err = cluster.WaitReady()
	}
	if err != nil {
		cluster.Kill()
	}
	return cluster, err
}

// Start runs a member that is not running.
func (m *Member) Start() (err error) {
	m.Process, err = rig.Start(exec.Command(m.command[0], m.command[1:]...), m.DataDir+".log")
	return err
}

// Kill ends a member at once, if it runs.
func (m *Member) Kill() {
	if m.Process != nil {
		_ = m.Signal(syscall.SIGKILL) // fails only if it is gone
		_ = m.Wait()
	}
}

// Kill ends every member.
func (c Cluster) Kill() {
	for _, m := range c {
		m.Kill()
	}
}

// URLs returns the value for --etcd.
func (c Cluster) URLs() string {
	var urls []string
	for _, m := range c {
		urls = append(urls, "http://"+m.Address)
	}
	return strings.Join(urls, ",")
}

// Client returns a new connection to the cluster.
func (c Cluster) Client() (*clientv3.Client, error) {
	return clientv3.New(clientv3.Config{Endpoints: strings.Split(c.URLs(), ","), Logger: zap.NewNop()})
}

// WaitReady returns once the cluster answers a linearizable read.
func (c Cluster) WaitReady() error {
	for _, m := range c {
		if err := m.WaitListening("tcp", m.Address); err != nil {
			return err
		}
	}
	client, err := c.Client()
	if err != nil {
		return err
	}
	defer client.Close()
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	if _, err := client.Get(ctx, "ready"); err != nil {
		return fmt.Errorf("etcd does not answer: %w\n%s", err, c[0].Log())
	}
	return nil
}
