package fleet

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc/status"
)

const (
	defaultQuota = 2 << 30 // etcd's, for versions that do not report theirs
	// uncompactedLimit is more revisions than an etcd that compacts is likely to keep.
	uncompactedLimit = 100_000
)

// checkMembers asks each endpoint for its version and size. A version that can
// give stale reads is an error with a lease, and a warning without one.
func (c *cluster) checkMembers(ctx context.Context, lease time.Duration) (warnings []string, err error) {
	ctx, cancel := context.WithTimeout(ctx, smallRequest.total/2)
	defer cancel()
	endpoints := c.client.Endpoints()
	replies, failures := make([]*clientv3.StatusResponse, len(endpoints)), make([]error, len(endpoints))
	var asking sync.WaitGroup
	for i, endpoint := range endpoints {
		asking.Go(func() { replies[i], failures[i] = c.client.Status(ctx, endpoint) })
	}
	asking.Wait()

	for i, reply := range replies {
		member := "etcd at " + endpoints[i]
		if failures[i] != nil {
			warnings = append(warnings, fmt.Sprintf("cannot check the version and size of %s: %s", member, status.Convert(failures[i]).Message()))
			continue
		}
		if !readsAreLinearizable(reply.Version) {
			problem := fmt.Sprintf("%s is version %s, which can give a host stale data: use 3.5.28, 3.6.9, 3.7 or later", member, reply.Version)
			if lease > 0 {
				return nil, errors.New(problem)
			}
			warnings = append(warnings, problem)
		}
		quota := reply.DbSizeQuota
		if quota <= 0 {
			quota = defaultQuota
		}
		switch {
		case slices.ContainsFunc(reply.Errors, func(alarm string) bool { return strings.Contains(alarm, etcdserverpb.AlarmType_NOSPACE.String()) }):
			warnings = append(warnings, member+" is full, and refuses every edit: compact and defragment it, then disarm its alarm")
		case reply.DbSize > quota/5*4:
			warnings = append(warnings, fmt.Sprintf("%s has used %d%% of its space, and will refuse revocations when it is full", member, 100*reply.DbSize/quota))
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
	return []string{c.name + " has never compacted its history, and so will fill up: start it with --auto-compaction-retention=1h"}
}
