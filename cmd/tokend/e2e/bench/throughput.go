package main

import (
	"context"
	"errors"
)

func (b *bench) cached(ctx context.Context) ([]row, error) {
	d, err := b.startDaemon(ctx, 1, defaultArgon2id)
	if err != nil {
		return nil, err
	}
	a := d.accounts[0]
	caddy, caddyErr := b.startCaddy(a)
	nginx, nginxErr := b.startNginx(a)
	echo, echoErr := b.startEcho()
	if err := errors.Join(caddyErr, nginxErr, echoErr); err != nil {
		return nil, err
	}
	if err := errors.Join(refusesWrongSecret(caddy, a), refusesWrongSecret(nginx, a)); err != nil {
		return nil, err
	}
	rate := func(socket, path string, a account) measure { return b.rateOf(ctx, httpLoad(socket, path, 32, a)) }
	bearer := account{secret: a.secret}
	rates, err := b.interleave(
		rate(d.Socket, authPath, bearer), rate(caddy, authPath, a), rate(nginx, authPath, a), rate(echo, authPath, bearer),
		rate(d.Socket, "/healthz", bearer), // the same server, with a handler that checks nothing
		rate(d.Socket, authPath, a))
	if err != nil {
		return nil, err
	}
	if b.chart != "" {
		err = writeChart(b.chart, []bar{
			{label: "Go echo, parses nothing", rate: rates[3].median()},
			{label: "tokend /healthz, checks nothing", rate: rates[4].median()},
			{label: "tokend /v1/auth, argon2id", rate: rates[0].median(), ours: true},
			{label: "nginx auth_basic, one {SHA} line", rate: rates[2].median()},
			{label: "Caddy basic_auth, cached", rate: rates[1].median()},
		})
	}
	return []row{
		ratioRow("beside Caddy's cached basic_auth", rates[0], rates[1], 2),
		ratioRow("the same, with Basic for tokend too", rates[5], rates[1], 2),
		ratioRow("beside nginx auth_basic, one {SHA} line", rates[0], rates[2], 1.7),
		ratioRow("beside a Go echo that parses nothing", rates[0], rates[3], 0.6),
		ratioRow("beside our server checking nothing", rates[0], rates[4], 0.75),
		ratioRow("(the echo itself beside nginx)", rates[3], rates[2], 0),
	}, err
}

func (b *bench) cacheOff(ctx context.Context) ([]row, error) {
	const connections = 8
	var measures []measure
	for _, flags := range [][]string{nil, {"--no-cache"}} {
		d, err := b.startDaemon(ctx, connections, defaultArgon2id, flags...)
		if err != nil {
			return nil, err
		}
		measures = append(measures, b.rateOf(ctx, httpLoad(d.Socket, authPath, connections, d.accounts...)))
	}
	rates, err := b.interleave(measures...)
	if err != nil {
		return nil, err
	}
	return []row{ratioRow("on beside off", rates[0], rates[1], 1000)}, nil
}

func (b *bench) saslauthd(ctx context.Context) ([]row, error) {
	const clients = 8
	ours := b.dir + "/sasl.sock"
	d, err := b.startDaemon(ctx, 1, defaultArgon2id, "--saslauthd-socket", ours)
	if err != nil {
		return nil, err
	}
	a := d.accounts[0]
	if _, err := saslLoad(ours, 1, a.forged(), "NO").once(); err != nil {
		return nil, err
	}
	theirs, err := b.startSaslauthd(a)
	if err != nil {
		return nil, err
	}
	rates, err := b.interleave(b.rateOf(ctx, saslLoad(ours, clients, a, "OK")), b.rateOf(ctx, saslLoad(theirs, clients, a, "OK")))
	if err != nil {
		return nil, err
	}
	return []row{ratioRow("beside saslauthd -c", rates[0], rates[1], 1)}, nil
}
