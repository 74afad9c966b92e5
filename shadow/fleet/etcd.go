package fleet

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"os"
	"strings"
	"sync/atomic"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"go.etcd.io/etcd/client/pkg/v3/transport"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/credentials"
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

// A cluster is a connection to etcd, for one fleet's keys. Requests stay with one
// member until it fails, where etcd's own client would keep sending a share of
// them to a member that is frozen.
type cluster struct {
	keys
	name    string // for errors
	members []*clientv3.Client
	current atomic.Pointer[clientv3.Client] // nil until a member has answered

	tls                *tls.Config // nil for plain HTTP
	user, passwordFile string
	token              credentials.PerRPCCredentialsBundle // what etcd gave for the password
	loggedIn           atomic.Bool

	// send makes one attempt at a request. Tests wrap it to force an order of events.
	send func(context.Context, clientv3.Op) (clientv3.OpResponse, error)
}

// dial does not wait for etcd: the first request does.
func dial(config Config) (_ *cluster, err error) {
	c := &cluster{
		keys: keys(config.Prefix), name: "etcd at " + strings.Join(config.Endpoints, ","),
		user: config.User, passwordFile: config.PasswordFile, token: credentials.NewPerRPCCredentialBundle(),
	}
	c.send = c.sendToCurrent
	if config.usesTLS() {
		// The certificate and key are read at each handshake, so they can be renewed in place.
		files := transport.TLSInfo{TrustedCAFile: config.CACert, CertFile: config.Cert, KeyFile: config.Key}
		if c.tls, err = files.ClientConfig(); err != nil {
			return nil, fmt.Errorf("cannot use the certificates for etcd: %v", err)
		}
	}
	reconnect := backoff.DefaultConfig
	reconnect.BaseDelay, reconnect.MaxDelay = retryPause, time.Second
	for _, endpoint := range config.Endpoints {
		m, err := clientv3.New(clientv3.Config{
			Endpoints:            []string{endpoint},
			TLS:                  c.tls,
			Logger:               zap.NewNop(),
			DialKeepAliveTime:    10 * time.Second,
			DialKeepAliveTimeout: 5 * time.Second,
			MaxUnaryRetries:      1,
			DialOptions: []grpc.DialOption{
				grpc.WithChainUnaryInterceptor(failFast),
				grpc.WithConnectParams(grpc.ConnectParams{Backoff: reconnect, MinConnectTimeout: 10 * time.Second}),
				grpc.WithPerRPCCredentials(c.token.PerRPCCredentials()),
			},
		})
		if err != nil {
			c.close()
			return nil, err
		}
		c.members = append(c.members, m)
	}
	return c, nil
}

// failFast makes a request fail with the reason why there is no connection,
// where etcd's client would wait and then report only a timeout.
func failFast(ctx context.Context, method string, request, reply any, conn *grpc.ClientConn,
	invoke grpc.UnaryInvoker, options ...grpc.CallOption,
) error {
	return invoke(ctx, method, request, reply, conn, append(options, grpc.WaitForReady(false))...)
}

func (c *cluster) close() {
	for _, m := range c.members {
		m.Close()
	}
}

// choose returns the member that requests go to. If there is none, it takes the
// first that answers a linearizable read, which a learner, a frozen member or
// one that is cut off does not.
func (c *cluster) choose(ctx context.Context) (*clientv3.Client, error) {
	if len(c.members) == 1 {
		return c.members[0], nil
	}
	if m := c.current.Load(); m != nil {
		return m, nil
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	type reply struct {
		member *clientv3.Client
		err    error
	}
	replies := make(chan reply, len(c.members))
	for _, m := range c.members {
		go func() {
			_, err := c.sendTo(ctx, m, clientv3.OpGet(c.head()))
			replies <- reply{m, err}
		}()
	}
	var first error
	for range c.members {
		r := <-replies
		if r.err == nil {
			c.current.Store(r.member)
			return r.member, nil
		}
		if first = cmp.Or(first, r.err); !isPassing(r.err) {
			first = r.err // a refusal says more than a member that is down
		}
	}
	return nil, first
}

func (c *cluster) sendToCurrent(ctx context.Context, op clientv3.Op) (clientv3.OpResponse, error) {
	m, err := c.choose(ctx)
	if err != nil {
		return clientv3.OpResponse{}, err
	}
	response, err := c.sendTo(ctx, m, op)
	if isPassing(err) {
		c.current.CompareAndSwap(m, nil)
	}
	return response, err
}

func (c *cluster) sendTo(ctx context.Context, m *clientv3.Client, op clientv3.Op) (clientv3.OpResponse, error) {
	if c.user != "" && !c.loggedIn.Load() {
		if err := c.logIn(ctx, m); err != nil {
			return clientv3.OpResponse{}, err
		}
	}
	response, err := m.Do(ctx, op)
	if errors.Is(err, rpctypes.ErrInvalidAuthToken) || errors.Is(err, rpctypes.ErrAuthOldRevision) ||
		errors.Is(err, rpctypes.ErrUserEmpty) {
		c.loggedIn.Store(false)
	}
	return response, err
}

// logIn reads the password each time, so that it can be changed in place.
func (c *cluster) logIn(ctx context.Context, m *clientv3.Client) error {
	text, err := os.ReadFile(c.passwordFile)
	if err != nil {
		return fmt.Errorf("cannot read the password: %v", err)
	}
	password := strings.TrimRight(strings.TrimPrefix(string(text), "\ufeff"), "\r\n")
	var token string
	switch response, err := m.Authenticate(ctx, c.user, password); {
	case err == nil:
		token = response.Token
	case !errors.Is(err, rpctypes.ErrAuthNotEnabled):
		return err
	}
	c.token.UpdateAuthToken(token)
	c.loggedIn.Store(true)
	return nil
}

// isPassing reports whether another attempt, or another member, may do better.
func isPassing(err error) bool {
	switch rpctypes.Error(err) {
	case rpctypes.Error(rpctypes.ErrGRPCNotSupportedForLearner), rpctypes.ErrTooManyRequests,
		rpctypes.ErrAuthOldRevision, rpctypes.ErrInvalidAuthToken:
		return true
	}
	return isTimeout(err) || codeOf(err) == codes.Unavailable
}

func isTimeout(err error) bool {
	return errors.Is(err, context.DeadlineExceeded) || codeOf(err) == codes.DeadlineExceeded
}

func codeOf(err error) codes.Code {
	if known, ok := errors.AsType[rpctypes.EtcdError](err); ok {
		return known.Code()
	}
	return status.Code(err)
}

// do sends a request until etcd answers it. An attempt that timed out may still
// be applied, so a write must carry a condition that lets it apply only once.
func (c *cluster) do(ctx context.Context, t timeout, op clientv3.Op) (clientv3.OpResponse, error) {
	bounded, cancel := context.WithTimeout(clientv3.WithRequireLeader(ctx), t.total)
	defer cancel()
	cause := "no answer"
	for limit := t.first; ; {
		attempt, cancel := context.WithTimeout(bounded, limit)
		response, err := c.send(attempt, op)
		if attempt.Err() != nil {
			limit *= 2
		}
		cancel()
		switch {
		case err == nil:
			return response, nil
		case !isPassing(err) && ctx.Err() == nil:
			return response, c.explain(err)
		case !isTimeout(err):
			cause = status.Convert(err).Message()
		}
		if sleep(bounded, retryPause) != nil {
			if errors.Is(ctx.Err(), context.Canceled) {
				return response, ctx.Err()
			}
			return response, fmt.Errorf("cannot reach %s: %s", c.name, cause)
		}
	}
}

func (c *cluster) explain(err error) error {
	switch {
	case errors.Is(err, rpctypes.ErrNoSpace):
		return fmt.Errorf("%s is full (%w): compact and defragment it, then disarm its alarm", c.name, err)
	case errors.Is(err, rpctypes.ErrUserEmpty):
		return fmt.Errorf("%s wants a user and password, or a client certificate: %w", c.name, err)
	case errors.Is(err, rpctypes.ErrPermissionDenied) && c.user != "":
		return fmt.Errorf("%s does not let this host's user do that: %w", c.name, err)
	case errors.Is(err, rpctypes.ErrPermissionDenied):
		return fmt.Errorf("%s does not let this host's certificate do that: %w", c.name, err)
	}
	return fmt.Errorf("%s: %w", c.name, err)
}

// txn runs then if every condition holds, and otherwise otherwise.
func (c *cluster) txn(ctx context.Context, t timeout, conditions []clientv3.Cmp, then []clientv3.Op,
	otherwise ...clientv3.Op,
) (*clientv3.TxnResponse, error) {
	response, err := c.do(ctx, t, clientv3.OpTxn(conditions, then, otherwise))
	return response.Txn(), err
}

// read runs gets at one revision, which is no older than the call.
func (c *cluster) read(ctx context.Context, gets ...clientv3.Op) (*clientv3.TxnResponse, error) {
	return c.txn(ctx, smallRequest, nil, gets)
}

// putIf does nothing unless the condition holds.
func (c *cluster) putIf(ctx context.Context, condition clientv3.Cmp, key, value string) error {
	_, err := c.txn(ctx, smallRequest, []clientv3.Cmp{condition}, []clientv3.Op{clientv3.OpPut(key, value)})
	return err
}

func (c *cluster) remove(ctx context.Context, keys ...string) error {
	for _, key := range keys {
		if _, err := c.do(ctx, smallRequest, clientv3.OpDelete(key)); err != nil {
			return err
		}
	}
	return nil
}

func getAll(prefix string) clientv3.Op { return clientv3.OpGet(prefix, clientv3.WithPrefix()) }

// rangeAt returns the result of a transaction's get by its position.
func rangeAt(response *clientv3.TxnResponse, i int) *clientv3.GetResponse {
	return (*clientv3.GetResponse)(response.Responses[i].GetResponseRange())
}

// sleep returns ctx's error if ctx ends first.
func sleep(ctx context.Context, d time.Duration) error {
	select {
	case <-ctx.Done():
	case <-time.After(d):
	}
	return ctx.Err()
}
