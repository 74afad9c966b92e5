package fleet

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"strings"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"go.etcd.io/etcd/client/pkg/v3/transport"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// A timeout bounds a request. The first attempt is short, since it may have
// gone to a frozen member, and each later one gets twice as long.
type timeout struct{ first, total time.Duration }

var (
	smallRequest  = timeout{time.Second, 8 * time.Second}
	commitRequest = timeout{time.Second, 20 * time.Second}
	largeRequest  = timeout{5 * time.Second, 40 * time.Second}
)

const retryPause = 100 * time.Millisecond

// A cluster is a connection to etcd, for one fleet's keys.
type cluster struct {
	keys
	client *clientv3.Client
	kv     clientv3.KV // the client's; tests wrap it to force an order of events
	name   string      // for errors
}

// dial does not wait for etcd: the first request does.
func dial(c Config) (*cluster, error) {
	var tlsConfig *tls.Config
	if c.usesTLS() {
		// The certificate and key are read at each handshake, so they can be renewed in place.
		var err error
		if tlsConfig, err = (transport.TLSInfo{TrustedCAFile: c.CACert, CertFile: c.Cert, KeyFile: c.Key}).ClientConfig(); err != nil {
			return nil, fmt.Errorf("cannot use the certificates for etcd: %v", err)
		}
	}
	reconnect := backoff.DefaultConfig
	reconnect.BaseDelay, reconnect.MaxDelay = retryPause, time.Second
	client, err := clientv3.New(clientv3.Config{
		Endpoints:            c.Endpoints,
		TLS:                  tlsConfig,
		Logger:               zap.NewNop(),
		DialKeepAliveTime:    10 * time.Second,
		DialKeepAliveTimeout: 5 * time.Second,
		MaxUnaryRetries:      1,
		DialOptions: []grpc.DialOption{
			grpc.WithChainUnaryInterceptor(failFast),
			grpc.WithConnectParams(grpc.ConnectParams{Backoff: reconnect, MinConnectTimeout: 10 * time.Second}),
		},
	})
	if err != nil {
		return nil, err
	}
	return &cluster{keys(c.Prefix), client, client.KV, "etcd at " + strings.Join(c.Endpoints, ",")}, nil
}

// failFast makes a request fail with the reason why there is no connection,
// where etcd's client would wait and then report only a timeout.
func failFast(ctx context.Context, method string, request, reply any, conn *grpc.ClientConn, invoke grpc.UnaryInvoker, options ...grpc.CallOption) error {
	return invoke(ctx, method, request, reply, conn, append(options, grpc.WaitForReady(false))...)
}

func (c *cluster) close() { c.client.Close() }

// do sends a request until etcd answers it. An attempt that timed out may still
// be applied, so a write must carry a condition that lets it apply only once.
func (c *cluster) do(ctx context.Context, t timeout, op clientv3.Op) (clientv3.OpResponse, error) {
	bounded, cancel := context.WithTimeout(clientv3.WithRequireLeader(ctx), t.total)
	defer cancel()
	cause := errors.New("no answer")
	for limit := t.first; ; {
		attempt, cancel := context.WithTimeout(bounded, limit)
		response, err := c.kv.Do(attempt, op)
		cancel()
		switch {
		case err == nil:
			return response, nil
		case errors.Is(err, context.DeadlineExceeded) || codeOf(err) == codes.DeadlineExceeded:
			limit *= 2
		case codeOf(err) == codes.Unavailable:
			cause = errors.New(status.Convert(err).Message())
		case ctx.Err() == nil:
			return response, c.explain(err)
		}
		if sleep(bounded, retryPause) != nil {
			if errors.Is(ctx.Err(), context.Canceled) {
				return response, ctx.Err()
			}
			return response, fmt.Errorf("cannot reach %s: %w", c.name, cause)
		}
	}
}

// txn runs then if every condition holds, and otherwise otherwise.
func (c *cluster) txn(ctx context.Context, t timeout, conditions []clientv3.Cmp, then []clientv3.Op, otherwise ...clientv3.Op) (*clientv3.TxnResponse, error) {
	response, err := c.do(ctx, t, clientv3.OpTxn(conditions, then, otherwise))
	return response.Txn(), err
}

// read runs gets at one revision, which is no older than the call.
func (c *cluster) read(ctx context.Context, gets ...clientv3.Op) (*clientv3.TxnResponse, error) {
	return c.txn(ctx, smallRequest, nil, gets)
}

// rangeAt returns the result of a transaction's get by its position.
func rangeAt(response *clientv3.TxnResponse, i int) *clientv3.GetResponse {
	return (*clientv3.GetResponse)(response.Responses[i].GetResponseRange())
}

func codeOf(err error) codes.Code {
	if known, ok := errors.AsType[rpctypes.EtcdError](err); ok {
		return known.Code()
	}
	return status.Code(err)
}

func (c *cluster) explain(err error) error {
	switch {
	case errors.Is(err, rpctypes.ErrNoSpace):
		return fmt.Errorf("%s is full (%w): compact and defragment it, then disarm its alarm", c.name, err)
	case errors.Is(err, rpctypes.ErrPermissionDenied), errors.Is(err, rpctypes.ErrUserEmpty):
		return fmt.Errorf("%s does not let this host's certificate do that: %w", c.name, err)
	}
	return fmt.Errorf("%s: %w", c.name, err)
}

// sleep returns ctx's error if ctx ends first.
func sleep(ctx context.Context, d time.Duration) error {
	select {
	case <-ctx.Done():
	case <-time.After(d):
	}
	return ctx.Err()
}
