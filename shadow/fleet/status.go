package fleet

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"math"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

const (
	defaultQuota = 2 << 30 // etcd's, for a member that does not report its own
	// uncompactedLimit is more revisions than an etcd that compacts is likely to keep.
	uncompactedLimit = 100_000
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
	Ahead    bool // it has edits that etcd has lost
	Expected bool // it was in the fleet that this one replaced, and has not joined yet
}

// Status reads the fleet's head and hosts, and looks at the health of etcd.
func (b *Backend) Status(ctx context.Context) (Status, error) {
	s, err := b.connect()
	if err != nil {
		return Status{}, err
	}
	v, err := s.observe(ctx, s.settings.Fleet, b.base(s), getAll(s.hosts()))
	if err != nil {
		return Status{}, err
	}
	hosts := make(map[string]HostStatus)
	for _, kv := range v.extra[0] {
		name, i := s.hostOf(string(kv.Key)), decodeInstance(kv.Value)
		h, seen := hosts[name]
		if !seen || i.Applied < h.Sequence {
			h.Sequence = i.Applied
		}
		hosts[name] = HostStatus{name, h.Sequence, h.Ahead || i.Ahead > 0, h.Expected || i.Expected}
	}
	status := Status{Fleet: v.Fleet, Sequence: v.Sequence, Lease: v.Lease}
	for _, name := range slices.Sorted(maps.Keys(hosts)) {
		status.Hosts = append(status.Hosts, hosts[name])
	}
	status.Warnings, _ = s.checkMembers(ctx, 0, 0) // without a lease, every finding is a warning
	status.Warnings = append(status.Warnings, s.checkCompaction(ctx, v.revision)...)
	status.Warnings = append(status.Warnings, s.checkUsageRole(ctx)...)
	if err := s.checkNoneAhead(v.extra[0]); err != nil {
		status.Warnings = append(status.Warnings, err.Error())
	}
	return status, nil
}

// health is what one member of etcd says of itself.
type health struct {
	version string
	// In bytes: its file, which is what the quota limits, and how much of that can take no new writes.
	size, used, quota int64
	full              bool
}

// exceeds reports whether that many more bytes take the member past a percentage of its quota.
func (h health) exceeds(percent int64, more int) bool {
	return h.used+int64(more) > h.quota/100*percent
}

// inspect asks a member for its status. Some versions give that to root alone,
// and others leave the quota out; their metrics have the same figures.
func (c *cluster) inspect(ctx context.Context, m *clientv3.Client) (health, error) {
	ctx, cancel := context.WithTimeout(ctx, smallRequest.total/2)
	defer cancel()
	var h health
	reply, err := etcdserverpb.NewMaintenanceClient(m.ActiveConnection()).Status(ctx, new(etcdserverpb.StatusRequest))
	if err == nil {
		h = health{version: reply.Version, size: reply.DbSize, used: reply.DbSizeInUse, quota: reply.DbSizeQuota}
		h.full = strings.Contains(strings.Join(reply.Errors, " "), etcdserverpb.AlarmType_NOSPACE.String())
	}
	if h.quota == 0 && !isTimeout(err) && codeOf(err) != codes.Unavailable {
		if metricsErr := c.readMetrics(ctx, m.Endpoints()[0], &h); metricsErr == nil {
			err = nil
		}
	}
	if h.quota = cmp.Or(h.quota, defaultQuota); h.quota < 0 { // the quota is switched off
		h.quota = math.MaxInt64 / 100
	}
	// etcd fills what a compaction has freed before its file grows, but not every gap can be filled.
	h.used = max(h.used, h.size-h.quota/20)
	return h, err
}

func (c *cluster) readMetrics(ctx context.Context, endpoint string, h *health) error {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, endpoint+"/metrics", nil)
	if err != nil {
		return err
	}
	response, err := (&http.Transport{TLSClientConfig: c.tls, DisableKeepAlives: true}).RoundTrip(request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	text, err := io.ReadAll(io.LimitReader(response.Body, 16<<20))
	for line := range strings.Lines(string(text)) {
		name, value, _ := strings.Cut(strings.TrimSpace(line), " ")
		number, _ := strconv.ParseFloat(value, 64) // zero for a comment
		switch name {
		case "etcd_mvcc_db_total_size_in_bytes":
			h.size = int64(number)
		case "etcd_mvcc_db_total_size_in_use_in_bytes":
			h.used = int64(number)
		case "etcd_server_quota_backend_bytes":
			h.quota = int64(number)
		}
		if version, ok := strings.CutPrefix(name, `etcd_server_version{server_version="`); ok {
			h.version = strings.TrimSuffix(version, `"}`)
		}
	}
	if h.version == "" {
		return cmp.Or(err, errors.New("its metrics have no version"))
	}
	return nil
}

// checkMembers asks each endpoint for its version and size. A version that may
// give stale reads is an error with a lease, and a warning without one. So is a
// member that is down, if fewer than needed are up.
func (c *cluster) checkMembers(ctx context.Context, lease time.Duration, needed int) (warnings []string, err error) {
	replies, failures := make([]health, len(c.members)), make([]error, len(c.members))
	var asking sync.WaitGroup
	for i, m := range c.members {
		asking.Go(func() { replies[i], failures[i] = c.inspect(ctx, m) })
	}
	asking.Wait()

	const good = "3.5.28, 3.6.9, 3.7 or later"
	up := len(c.members)
	for i, h := range replies {
		member := "etcd at " + c.members[i].Endpoints()[0]
		switch err := failures[i]; {
		case err != nil:
			problem := fmt.Sprintf("cannot check the version and size of %s: %s", member, status.Convert(err).Message())
			if up--; lease > 0 && (up < needed || !isPassing(err)) {
				return nil, fmt.Errorf("%s; a lease needs %s", problem, good)
			}
			warnings = append(warnings, problem)
		case !readsAreLinearizable(h.version):
			problem := fmt.Sprintf("%s is version %s, which can give a host stale data: use %s", member, h.version, good)
			if lease > 0 {
				return nil, errors.New(problem)
			}
			warnings = append(warnings, problem)
		}
		switch {
		case h.full:
			warnings = append(warnings,
				member+" is full, and refuses every edit: compact and defragment it, then disarm its alarm")
		case h.exceeds(revocationsOnly, 0):
			warnings = append(warnings, fmt.Sprintf("%s has used %d%% of its space, so only revocations go through: "+
				"compact and defragment it", member, 100*h.used/h.quota))
		}
	}
	return warnings, nil
}

// readsAreLinearizable reports whether a version of etcd has the fix for stale
// reads after a member's process was paused. 3.4 has other faults besides.
func readsAreLinearizable(version string) bool {
	v := make([]int, 3)
	if _, err := fmt.Sscanf(version, "%d.%d.%d", &v[0], &v[1], &v[2]); err != nil {
		return false
	}
	return slices.Compare(v, []int{3, 6, 9}) >= 0 || v[0] == 3 && v[1] == 5 && v[2] >= 28
}

// checkCompaction warns if etcd has many revisions and can still read its first.
func (c *cluster) checkCompaction(ctx context.Context, revision int64) []string {
	if revision < uncompactedLimit {
		return nil
	}
	if _, err := c.read(ctx, clientv3.OpGet(c.head(), clientv3.WithRev(1))); err != nil {
		return nil
	}
	return []string{c.name + " has never compacted its history, and so will fill up: " +
		"start it with --auto-compaction-retention=1h"}
}

// checkUsageRole warns if this host may not write the fleet's usage. etcd checks
// the rights to a transaction's writes even if its condition fails, so it writes nothing.
func (c *cluster) checkUsageRole(ctx context.Context) []string {
	never := clientv3.Compare(clientv3.Version(c.usage()), "<", 0)
	if err := c.putIf(ctx, never, c.usage(), ""); !errors.Is(err, rpctypes.ErrPermissionDenied) {
		return nil
	}
	return []string{fmt.Sprintf("this host cannot use quotas or report its usage; give its role the right: "+
		"etcdctl role grant-permission ROLE --prefix readwrite %s", c.usage())}
}
