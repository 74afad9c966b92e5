package main

import (
	"context"
	"errors"

	"github.com/tokend/tokend/cmd/tokend/e2e/rig"
)

// bearer is the first account's token, sent alone.
func (d *daemon) bearer() account { return account{secret: d.accounts[0].secret} }

func (b *bench) cached(ctx context.Context) ([]row, error) {
	const connections = 32
	d, err := b.startDaemon(ctx, 1, defaultArgon2id)
	if err != nil {
		return nil, err
	}
	a := d.accounts[0]
	caddySocket, caddyErr := b.startCaddy(a)
	nginxSocket, nginxErr := b.startNginx(a)
	floorSocket, floorErr := b.startFloor()
	if err := errors.Join(caddyErr, nginxErr, floorErr); err != nil {
		return nil, err
	}
	if err := errors.Join(refusesWrongSecret(caddySocket, a), refusesWrongSecret(nginxSocket, a)); err != nil {
		return nil, err
	}
	var (
		ours  = d.under(httpLoad(d.Socket, authPath, connections, d.bearer()))
		basic = d.under(httpLoad(d.Socket, authPath, connections, a))
		nginx = &contender{load: httpLoad(nginxSocket, authPath, connections, a)}
		caddy = &contender{load: httpLoad(caddySocket, authPath, connections, a)}
		floor = &contender{load: httpLoad(floorSocket, authPath, connections, d.bearer())}
	)
	if err := b.compare(ctx, ours, basic, nginx, caddy, floor); err != nil {
		return nil, err
	}
	if b.chart != "" {
		err = writeChart(b.chart, []bar{
			{label: "An epoll server that parses nothing", rate: floor.rate.median()},
			{label: "tokend /v1/auth, argon2id", rate: ours.rate.median(), ours: true},
			{label: "nginx auth_basic, one {SHA} line", rate: nginx.rate.median()},
			{label: "Caddy basic_auth, cached", rate: caddy.rate.median()},
		})
	}
	return []row{
		ours.against(nginx, "against nginx auth_basic, one {SHA} line", 1.5),
		basic.against(nginx, "the same, with Basic for tokend too", 1.5),
		ours.against(caddy, "against Caddy's cached basic_auth", 3),
		ours.against(floor, "against the floor, which parses nothing", 0.45),
	}, err
}

func (b *bench) proxy(ctx context.Context) ([]row, error) {
	const connections = 32
	d, err := b.startDaemon(ctx, 1, defaultArgon2id)
	floorSocket, floorErr := b.startFloor()
	if err := errors.Join(err, floorErr); err != nil {
		return nil, err
	}
	sockets, err := b.startProxy(d.Socket, floorSocket)
	if err != nil {
		return nil, err
	}
	if err := refusesWrongSecret(sockets[0], d.accounts[0]); err != nil {
		return nil, err
	}
	var (
		ours  = d.under(httpLoad(sockets[0], "/", connections, d.bearer()))
		floor = &contender{load: httpLoad(sockets[1], "/", connections, d.bearer())}
	)
	if err := b.compare(ctx, ours, floor); err != nil {
		return nil, err
	}
	return []row{
		ours.against(floor, "against the floor behind the same nginx", 0.75),
	}, nil
}

func (b *bench) otherClients(ctx context.Context) ([]row, error) {
	trust, err := rig.WriteCertificate(b.dir+"/cert.pem", b.dir+"/key.pem")
	if err != nil {
		return nil, err
	}
	address, err := rig.FreePort()
	if err != nil {
		return nil, err
	}
	d, err := b.startDaemon(ctx, 1, defaultArgon2id,
		"--listen", address, "--tls-cert", b.dir+"/cert.pem", "--tls-key", b.dir+"/key.pem")
	if err != nil {
		return nil, err
	}
	var (
		auth   = d.under(httpLoad(d.Socket, authPath, 32, d.bearer()))
		single = d.under(httpLoad(d.Socket, authPath, 1, d.bearer()))
		verify = d.under(verifyLoad(d.Socket, 32, d.bearer()))
		secure = d.under(httpLoad(address, authPath, 32, d.bearer()))
	)
	secure.load.tls = trust
	if err := b.compare(ctx, auth, single, verify, secure); err != nil {
		return nil, err
	}
	return []row{
		single.against(auth, "one connection", 0),
		verify.against(auth, "/v1/verify on 32", 0),
		secure.against(auth, "TLS on 32", 0),
	}, nil
}

func (b *bench) cacheOff(ctx context.Context) ([]row, error) {
	const connections = 8
	var onAndOff []*contender
	for _, flags := range [][]string{nil, {"--no-cache"}} {
		d, err := b.startDaemon(ctx, connections, defaultArgon2id, flags...)
		if err != nil {
			return nil, err
		}
		onAndOff = append(onAndOff, d.under(httpLoad(d.Socket, authPath, connections, d.accounts...)))
	}
	if err := b.compare(ctx, onAndOff...); err != nil {
		return nil, err
	}
	return []row{onAndOff[0].against(onAndOff[1], "on against off", 1000)}, nil
}

func (b *bench) saslauthd(ctx context.Context) ([]row, error) {
	const clients = 8
	socket := b.dir + "/sasl.sock"
	d, err := b.startDaemon(ctx, 1, defaultArgon2id, "--saslauthd-socket", socket)
	if err != nil {
		return nil, err
	}
	a := d.accounts[0]
	if _, err := saslLoad(socket, 1, a.forged(), "NO").once(); err != nil {
		return nil, err
	}
	cyrusSocket, err := b.startSaslauthd(a)
	if err != nil {
		return nil, err
	}
	ours, cyrus := d.under(saslLoad(socket, clients, a, "OK")), &contender{load: saslLoad(cyrusSocket, clients, a, "OK")}
	if err := b.compare(ctx, ours, cyrus); err != nil {
		return nil, err
	}
	return []row{ours.against(cyrus, "against saslauthd -c", 1)}, nil
}
