GO ?= go
VERSION ?= $(shell git describe --tags --always --dirty 2>/dev/null || echo devel)
LDFLAGS = -s -w -X main.version=$(VERSION)
STATICCHECK = $(GO) run honnef.co/go/tools/cmd/staticcheck@v0.8.2
MODULES = . $(dir $(shell find cmd docs -name go.mod))

# Keeps the edits that tests make out of this machine's journal.
export TOKEND_JOURNAL_SOCKET :=

.PHONY: all run test race lint lint-scripts integration compat proofs soak bench clean

all: build/tokend

# Rebuilt only when a source is newer, since "sudo make install" often finds no Go.
build/tokend: go.mod go.sum $(shell find cmd api shadow verifycache lockfile \( -name testdata -o -name e2e -o -name bench \) -prune -o -type f ! -name '*_test.go' -print)
	CGO_ENABLED=0 $(GO) build -trimpath -ldflags '$(LDFLAGS)' -o $@ ./cmd/tokend
	@touch $@

run: build/tokend
	@sh docs/examples/try.sh build/tokend

# -count=1, because Go's test cache cannot see into the binary that some tests build.
test:
	$(GO) test -count=1 ./...

race:
	$(GO) test -count=1 -race ./...

lint:
	@unformatted=$$(gofmt -l api cmd docs lockfile shadow verifycache) && test -z "$$unformatted" || { echo "gofmt would change: $$unformatted"; exit 1; }
	for module in $(MODULES); do (cd $$module && $(GO) vet -tags integration ./... && $(STATICCHECK) -tags integration ./...) || exit; done

lint-scripts:
	shellcheck .ci/* systemd/deb/p* $(shell find systemd -name '*.sh')

# Runs, in each package, only the tests that the tag adds to it.
integration:
	.ci/tagged-tests '$(GO)' integration ./cmd/tokend/e2e/compat

# It builds the latest release from the repository's history.
compat:
	$(GO) test -count=1 -timeout 30m -tags integration ./cmd/tokend/e2e/compat

proofs:
	TOKEND_PROOF=long $(GO) test -count=1 -p 1 -timeout 1h -v -run TestCacheIsInvisible ./verifycache
	TOKEND_PROOF=long $(GO) test -count=1 -p 1 -timeout 1h -v -skip TestSoak ./cmd/tokend/e2e/proof
	TOKEND_PROOF=long $(GO) test -count=1 -p 1 -timeout 1h -v -run 'TestIssuerStaysWithinReach|TestKill' ./api/admin ./cmd/tokend/e2e/admin

soak:
	TOKEND_PROOF=long $(GO) test -count=1 -timeout 30m -v -run TestSoak ./cmd/tokend/e2e/proof

bench:
	@mkdir -p build
	$(GO) run ./cmd/tokend/bench -chart build/benchmark.svg $(BENCH_FLAGS)

clean:
	rm -rf build

include systemd/package.mk
include cmd/tokend/e2e/fleet/fleet.mk
