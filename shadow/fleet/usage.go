package fleet

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"slices"
	"strings"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/tokend/tokend/lockfile"
	"github.com/tokend/tokend/shadow/internal/sidefile"
	"github.com/tokend/tokend/verifycache"
)

// Usage is a copy of some of a fleet's keys under PREFIX/usage/. A host that leaves
// keeps all of them in a file beside its store, and Init starts a new fleet with them.
type Usage struct {
	Version int               `json:"version"`
	Host    string            `json:"host"`   // the name of the host that made the copy
	Values  map[string][]byte `json:"values"` // by the rest of the key

	// Hosts are the fleet's hosts. They are nil in a file.
	Hosts []string `json:"-"`
}

const usageVersion = 1

// relative has the layout of the keys in [Usage.Values].
const relative keys = ""

func (u *Usage) with(prefix string) map[string][]byte {
	prefix = strings.TrimPrefix(prefix, relative.usage())
	found := make(map[string][]byte)
	for key, value := range u.Values {
		if rest, ok := strings.CutPrefix(key, prefix); ok {
			found[rest] = value
		}
	}
	return found
}

// Counts returns the rows of a month or, for "", those that belong to no month.
func (u *Usage) Counts(month string) (all []Count, err error) {
	for _, value := range u.with(relative.shards(month)) {
		counts, err := decodeShard(value)
		if err != nil || slices.ContainsFunc(counts, Count.malformed) {
			return nil, errNotUsage
		}
		all = append(all, counts...)
	}
	return all, nil
}

// Progress returns that of each reporter.
func (u *Usage) Progress() (map[string]Progress, error) {
	all := make(map[string]Progress)
	for reporter, value := range u.with(relative.progress()) {
		var p Progress
		if json.Unmarshal(value, &p) != nil {
			return nil, errNotUsage
		}
		all[reporter] = p
	}
	return all, nil
}

func accountKey(id verifycache.Account) string {
	return strings.TrimPrefix(relative.account(id), relative.usage())
}

func (u *Usage) account(id verifycache.Account) (a account, err error) {
	if value := u.Values[accountKey(id)]; value != nil && json.Unmarshal(value, &a) != nil {
		return a, errNotUsage
	}
	return a, nil
}

// Elsewhere returns what was granted of an account to hosts other than the one that made the copy.
func (u *Usage) Elsewhere(id verifycache.Account) (int64, error) {
	a, err := u.account(id)
	if a.Start != id.Start {
		return 0, err
	}
	return a.total() - a.Shares[u.Host].total(), err
}

// carrying adds what a host's own ledger knows to u, which may be nil.
func (u *Usage) carrying(host claimant, known []Spending) (*Usage, error) {
	if u == nil || u.Values == nil {
		u = &Usage{Values: make(map[string][]byte)}
	}
	for _, s := range known {
		a, err := u.account(s.Account)
		if err != nil {
			return nil, err
		}
		a.carry(host, s)
		u.Values[accountKey(s.Account)] = []byte(encode(a))
	}
	return u, nil
}

// Usage reads the fleet's counts of a month, or with "" those of no month, at one revision.
// If id is not empty, those of other ids may be left out. Outside a fleet it is [KeptUsage].
func (b *Backend) Usage(ctx context.Context, month, id string) (*Usage, error) {
	s, err := b.connect()
	if errors.Is(err, ErrNotJoined) {
		return KeptUsage(b.path)
	} else if err != nil {
		return nil, err
	}
	counts := getAll(s.shards(month))
	if id != "" {
		counts = clientv3.OpGet(s.shard(month, shardOf(id)))
	}
	v, err := s.observe(ctx, s.settings.Fleet, state{}, getAll(s.hosts()), getAll(s.progress()), counts)
	if err != nil {
		return nil, err
	}
	u := &Usage{Values: make(map[string][]byte), Hosts: []string{}}
	u.Hosts = slices.AppendSeq(u.Hosts, maps.Keys(s.hostNames(v.extra[0])))
	slices.Sort(u.Hosts)
	for _, kv := range slices.Concat(v.extra[1:]...) {
		u.Values[strings.TrimPrefix(string(kv.Key), s.usage())] = kv.Value
	}
	return u, nil
}

// readAll returns the values under a prefix at one revision, by the rest of their keys.
func (c *cluster) readAll(ctx context.Context, prefix string) (map[string][]byte, error) {
	values, end := make(map[string][]byte), clientv3.GetPrefixRangeEnd(prefix)
	for from, revision := prefix, int64(0); ; {
		get := clientv3.OpGet(from, clientv3.WithRange(end), clientv3.WithLimit(1000), clientv3.WithRev(revision))
		response, err := c.do(ctx, largeRequest, get)
		if err != nil {
			return nil, err
		}
		page := response.Get()
		for _, kv := range page.Kvs {
			values[strings.TrimPrefix(string(kv.Key), prefix)], from = kv.Value, string(kv.Key)+"\x00"
		}
		if !page.More {
			return values, nil
		}
		if revision == 0 {
			revision = page.Header.Revision
		}
	}
}

// copyUsage returns all of the fleet's usage and accounts.
func (s session) copyUsage(ctx context.Context) (*Usage, error) {
	values, err := s.readAll(ctx, s.usage())
	return &Usage{Version: usageVersion, Host: s.settings.Host, Values: values}, err
}

// putUsage gives a fleet that does not exist yet the usage of an earlier one.
func (c *cluster) putUsage(ctx context.Context, u *Usage) error {
	if u == nil {
		return nil
	}
	var puts []clientv3.Op
	for key, value := range u.Values {
		puts = append(puts, clientv3.OpPut(c.usage()+key, string(value)))
	}
	for len(puts) > 0 {
		n := max(fitting(puts), 1)
		if err := c.writeIf(ctx, c.noFleet(), nest(puts[:n])...); err != nil {
			return err
		}
		puts = puts[n:]
	}
	return nil
}

// keep saves the copy beside the store at path.
func (u *Usage) keep(ctx context.Context, path string) error {
	if len(u.Values) == 0 {
		return nil
	}
	return lockfile.Update(ctx, KeptUsagePath(path), func(*os.File) ([]byte, error) { return json.Marshal(u) })
}

// KeptUsagePath returns the file in which a host that has left a fleet keeps that fleet's usage.
func KeptUsagePath(store string) string { return sidefile.Path(store, sidefile.Usage) }

// KeptUsage reads that file. It returns nil if there is none.
func KeptUsage(store string) (*Usage, error) {
	text, err := os.ReadFile(KeptUsagePath(store))
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	u := new(Usage)
	if json.Unmarshal(text, u) != nil || u.Version != usageVersion {
		return nil, fmt.Errorf("%s is damaged, or from a newer tokend", KeptUsagePath(store))
	}
	return u, nil
}
