package fleet

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
)

// Status describes a fleet at one moment.
type Status struct {
	Fleet    string
	Sequence uint64
	Lease    time.Duration // zero for none
	Hosts    []HostStatus  // in the order of their names
	Warnings []string      // about etcd
}

// HostStatus is what a host has acknowledged.
type HostStatus struct {
	Name string
	// Sequence is the last edit that the host has confirmed. For one lease after
	// its sync has started, that is the last that the previous sync applied.
	Sequence uint64
}

// Status reads the fleet's head and hosts, and looks at the health of etcd.
func (b *Backend) Status(ctx context.Context) (Status, error) {
	s, err := b.connect()
	if err != nil {
		return Status{}, err
	}
	v, err := s.observe(ctx, s.settings.Fleet, b.base(s), s.listInstances())
	if err != nil {
		return Status{}, err
	}
	applied := make(map[string]uint64)
	for _, kv := range v.extra.Kvs {
		name, i := s.hostOf(string(kv.Key)), decodeInstance(kv.Value)
		if other, ok := applied[name]; !ok || i.Applied < other {
			applied[name] = i.Applied
		}
	}
	status := Status{Fleet: v.Fleet, Sequence: v.Sequence, Lease: v.Lease}
	for _, name := range slices.Sorted(maps.Keys(applied)) {
		status.Hosts = append(status.Hosts, HostStatus{name, applied[name]})
	}
	status.Warnings, _ = s.checkMembers(ctx, 0) // without a lease, every finding is a warning
	status.Warnings = append(status.Warnings, s.checkCompaction(ctx, v.revision)...)
	return status, nil
}

// Forget removes a host that is gone, so that edits no longer wait for it. With
// a lease, Forget first stops the host from renewing and waits the lease out.
// Without one it takes the caller's word that the host answers no requests.
func (b *Backend) Forget(ctx context.Context, host string) error {
	s, err := b.connect()
	if err != nil {
		return err
	}
	if host == s.settings.Host {
		return fmt.Errorf("%w: %s is this host; use `tokend fleet leave`", ErrRefused, host)
	}
	list := clientv3.OpGet(s.host(host), clientv3.WithPrefix())
	v, err := s.observe(ctx, s.settings.Fleet, state{}, list)
	if err != nil {
		return err
	}
	if len(v.extra.Kvs) == 0 {
		return fmt.Errorf("%w: the fleet has no host of that name", ErrRefused)
	}
	var retired []string
	for _, kv := range v.extra.Kvs {
		key, i := string(kv.Key), decodeInstance(kv.Value)
		i.Retired = true
		exists := clientv3.Compare(clientv3.CreateRevision(key), ">", 0)
		if _, err := s.txn(ctx, smallRequest, []clientv3.Cmp{exists}, []clientv3.Op{clientv3.OpPut(key, encode(i))}); err != nil {
			return err
		}
		retired = append(retired, key)
	}
	if v.Lease > 0 {
		if err := sleep(ctx, outlast(v.Lease)); err != nil {
			return err
		}
	}
	if err := s.remove(ctx, retired); err != nil {
		return err
	}
	response, err := s.read(ctx, list)
	if err == nil && rangeAt(response, 0).Count > 0 {
		err = fmt.Errorf("%w: %s is running, and has registered again; run `tokend fleet leave` there", ErrRefused, host)
	}
	return err
}
