package main

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net/netip"
	"time"

	"github.com/tokend/tokend/shadow"
)

// tokenKinds serves one store with a plain generated token, one that has limits,
// and 100,000 foreign tokens.
func (b *bench) tokenKinds(ctx context.Context) ([]row, error) {
	const connections, foreignTokens = 32, 100_000
	d, err := b.startDaemon(ctx, 2, defaultArgon2id)
	if err != nil {
		return nil, err
	}
	foreign := make([]account, foreignTokens)
	err = shadow.Edit(ctx, d.File, func(draft *shadow.Draft) error {
		for i := range foreign {
			foreign[i].secret = "shop_live_" + rand.Text() + rand.Text()
			credential, err := shadow.NewForeignCredential([]byte(foreign[i].secret))
			if err != nil {
				return err
			}
			if _, err := draft.Put(shadow.Token{ID: fmt.Sprint("shop-", i), Current: credential, Scopes: []string{saslService}}); err != nil {
				return err
			}
		}
		limited, getErr := draft.Get(d.accounts[1].id)
		limited.Rate = shadow.Rate{Requests: 10_000_000, Per: time.Second} // never reached
		limited.CIDRs = []netip.Prefix{netip.MustParsePrefix("192.0.2.0/24")}
		_, putErr := draft.Put(limited)
		return errors.Join(getErr, putErr)
	})
	if err != nil {
		return nil, err
	}
	withLimits := account{secret: d.accounts[1].secret}
	outside := httpLoad(d.Socket, authPath+"?address=198.51.100.7", 1, withLimits)
	outside.check = httpStatus("403")
	_, err = outside.once()
	if err := errors.Join(err, refusesWrongSecret(d.Socket, foreign[0])); err != nil {
		return nil, err
	}

	var (
		plain      = d.under(httpLoad(d.Socket, authPath, connections, d.bearer()))
		oneForeign = d.under(httpLoad(d.Socket, authPath, connections, foreign[foreignTokens/2]))
		allForeign = d.under(httpLoad(d.Socket, authPath, connections, foreign...))
		limited    = d.under(httpLoad(d.Socket, authPath+"?address=192.0.2.7", connections, withLimits))
	)
	if err := b.compare(ctx, plain, oneForeign, allForeign, limited); err != nil {
		return nil, err
	}
	return []row{
		oneForeign.against(plain, "a foreign token among 100,000", 0.9),
		allForeign.against(plain, "each of the 100,000, one after another", 0),
		limited.against(plain, "a token with a rate and a range", 0.9),
	}, nil
}
