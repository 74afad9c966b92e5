# Installing and packaging. The top Makefile includes this file and supplies
# GO, VERSION, LDFLAGS and build/tokend.

PREFIX ?= /usr/local
DESTDIR ?=

DEB_ARCHES ?= amd64 arm64
DEB_MAINTAINER ?= The tokend authors <root@localhost>
# A Debian version starts with a digit, and a later build must sort later. A
# tree with no release tag is therefore numbered by its count of commits.
DEB_VERSION ?= $(shell echo '$(VERSION)' | sed -E 's/^v//; /^[0-9]+\./!s/^/0.0.0+$(shell git rev-list --count HEAD 2>/dev/null || echo 0)./; s/-([0-9]+-g)/+\1/; s/-dirty/+dirty/; s/-/~/g')
NFPM ?= $(GO) run github.com/goreleaser/nfpm/v2/cmd/nfpm@v2.48.0
# Dates the man page and the package's files, so that one commit gives one package.
SOURCE_DATE_EPOCH ?= $(shell git log -1 --format=%ct 2>/dev/null || date +%s)
export SOURCE_DATE_EPOCH

IMAGE ?= localhost/tokend:latest
# The OCI format has no health check. For Docker: IMAGE_BUILD='docker build'.
IMAGE_BUILD ?= podman build --format docker --timestamp $(SOURCE_DATE_EPOCH)

.PHONY: install uninstall package image docs test-systemd test-image test-metrics build/deb/tokend $(DEB_ARCHES:%=package-%)

all: build/notices

build/notices: build/tokend systemd/notices.sh
	systemd/notices.sh '$(GO)' >$@.new
	@mv $@.new $@

install: build/tokend build/notices
	systemd/install.sh install '$(DESTDIR)' '$(PREFIX)' build/tokend build/notices build/tokend

uninstall:
	systemd/install.sh uninstall '$(DESTDIR)' '$(PREFIX)'

package: $(DEB_ARCHES:%=package-%)

# A package takes nothing from build/tokend, which may be of another version.
# This one, for the host, prints the manual and the completions.
build/deb/tokend:
	CGO_ENABLED=0 $(GO) build -trimpath -ldflags '$(LDFLAGS)' -o $@ ./cmd/tokend

$(DEB_ARCHES:%=package-%): package-%: build/deb/tokend
	rm -rf build/deb/$* build/tokend_*_$*.deb
	mkdir -p build/deb/$*
	CGO_ENABLED=0 GOOS=linux GOARCH=$* $(GO) build -trimpath -ldflags '$(LDFLAGS)' -o build/deb/$*/tokend ./cmd/tokend
	GOARCH=$* systemd/notices.sh '$(GO)' >build/deb/$*/notices
	systemd/install.sh install build/deb/$*/root /usr build/deb/$*/tokend build/deb/$*/notices build/deb/tokend
	gzip -9n build/deb/$*/root/usr/share/man/man1/tokend.1
	find build/deb/$*/root -exec touch -d @$(SOURCE_DATE_EPOCH) {} +
	cp systemd/deb/* build/deb/$*/
	cd build/deb/$* && DEB_ARCH=$* DEB_VERSION='$(DEB_VERSION)' DEB_MAINTAINER='$(DEB_MAINTAINER)' \
		$(NFPM) package --packager deb --target ../..
	rm -rf build/deb/$*/root

image: build/tokend build/notices
	rm -rf build/image
	install -D -m 755 build/tokend build/image/root/usr/bin/tokend
	install -D -m 644 build/notices build/image/root/usr/share/doc/tokend/copyright
	install -d -m 750 build/image/empty/tokend
	$(IMAGE_BUILD) --tag '$(IMAGE)' --file systemd/image/Containerfile build/image

test-image: image
	systemd/image/test.sh '$(IMAGE)'

build/boot/root.img: systemd/boot/image.sh systemd/boot/boot-test.service
	systemd/boot/image.sh build/boot

build/boot/etcd: $(wildcard cmd/tokend/e2e/etcd/*)
	mkdir -p build/boot
	etcd=$$(CGO_ENABLED=0 $(GO) tool -C cmd/tokend/e2e/etcd -n etcd) && cp "$$etcd" $@

# The latest release's package, for the boot test to upgrade. It needs the repository's history.
build/boot/release.deb: cmd/tokend/e2e/rig/release.go
	rm -rf build/boot/.release && mkdir -p build/boot/.release
	git archive $$(sed -n 's/^\tRelease *= "\(.*\)".*/\1/p' $<) | tar -x -C build/boot/.release
	$(MAKE) -C build/boot/.release package-amd64 VERSION=release DEB_VERSION=0.0.0
	mv build/boot/.release/build/tokend_*_amd64.deb $@
	rm -rf build/boot/.release

test-systemd: package-amd64 build/boot/root.img build/boot/etcd build/boot/release.deb
	systemd/boot/run.sh build/boot

test-metrics: build/tokend
	systemd/test-metrics.sh build/tokend

docs:
	mkdir -p build
	$(GO) run ./cmd/tokend manual markdown >build/cli.md
	mv build/cli.md docs/cli.md
