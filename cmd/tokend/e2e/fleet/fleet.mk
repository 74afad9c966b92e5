# Only these targets, "integration" and "bench" build etcd, from ../etcd.

.PHONY: run-fleet fleet-proof

run-fleet: build/tokend
	@echo 'Building etcd; the first time takes a few minutes.'
	@etcd=$$(CGO_ENABLED=0 $(GO) tool -C cmd/tokend/e2e/etcd -n etcd) && sh cmd/tokend/e2e/fleet/try.sh "$(CURDIR)/build/tokend" "$$etcd"

proofs: fleet-proof

fleet-proof:
	TOKEND_PROOF=long $(GO) test -count=1 -timeout 1h -v -tags integration -run TestNoStaleAcceptUnderFaults ./cmd/tokend/e2e/fleet
