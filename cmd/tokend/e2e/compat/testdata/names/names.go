// Package names uses the Go names that a released manual shows in its prose, with
// the types that they had. Its blocks of code and its examples show the others.
package names

import (
	"context"
	"crypto/tls"
	"errors"
	"net/http"
	"net/netip"
	"time"

	"github.com/tokend/tokend/api/client"
)

var (
	c *client.Client

	_ func(string, *tls.Config) *client.Client                       = client.NewTLS
	_ func(string) *client.Client                                    = client.NewPlaintext
	_ func(context.Context, client.Request) (client.Identity, error) = c.Check
	_ func(context.Context) (client.Status, error)                   = c.Status

	_ = []func(context.Context) error{c.FlushCache, c.EnableCache, c.DisableCache}
	_ = client.Request{ID: "", Secret: "", Scopes: []string{}, Address: netip.Addr{}}
	_ = errors.Is(&client.RateError{RetryAfter: time.Second}, client.ErrBusy)
	_ = errors.Is(&client.RefusedError{Reason: "scope"}, client.ErrUnavailable)

	_ func(http.Handler) http.Handler = c.RequireWith(client.RequireOptions{
		Scopes: []string{}, Basic: true, Header: "", Address: client.RemoteAddress,
	})
)
