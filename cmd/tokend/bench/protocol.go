package main

import (
	"bytes"
	"context"
	"encoding/base64"
	"encoding/binary"
	"fmt"
	"hash/crc32"
	"slices"
	"strconv"
	"time"

	"github.com/tokend/tokend/cmd/tokend/e2e/rig"
)

// An account is a credential that the servers under test know.
type account struct{ id, secret string }

// forged returns a with a wrong secret that has the correct KEY and checksum, so
// that tokend can refuse it only by the comparison that is being timed.
func (a account) forged() account {
	const digits, checkLen = "0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz", 6
	text, end := []byte(a.secret), len(a.secret)-checkLen
	copy(text[end-10:], "0000000000")
	for sum, i := crc32.ChecksumIEEE(text[:end]), len(text)-1; i >= end; sum, i = sum/62, i-1 {
		text[i] = digits[sum%62]
	}
	return account{a.id, string(text)}
}

const authPath = "/v1/auth"

// httpRequest sends a secret alone as a bearer token, and one with an id as Basic.
func httpRequest(buf []byte, path string, a account) []byte {
	buf = append(append(append(buf, "GET "...), path...), " HTTP/1.1\r\nHost: localhost\r\nAuthorization: "...)
	if a.id == "" {
		buf = append(append(buf, "Bearer "...), a.secret...)
	} else {
		buf = base64.StdEncoding.AppendEncode(append(buf, "Basic "...), []byte(a.id+":"+a.secret))
	}
	return append(buf, "\r\n\r\n"...)
}

// httpLoad cycles through the accounts, and wants 200 for each. With as many
// connections as accounts, each connection keeps to its own.
func httpLoad(socket, path string, connections int, accounts ...account) load {
	var text []byte // all requests in a row, which is kind to the generator's cache
	starts := []int{0}
	for _, a := range accounts {
		text = httpRequest(text, path, a)
		starts = append(starts, len(text))
	}
	next := -1
	return load{socket: socket, connections: connections, check: httpStatus("200"), request: func(buf []byte, connection int) []byte {
		if next = (next + 1) % len(accounts); len(accounts) == connections {
			next = connection
		}
		return append(buf, text[starts[next]:starts[next+1]]...)
	}}
}

// postLoad posts a body on 32 connections, and wants 200 with accepted in each reply.
func postLoad(socket, path, body, accepted string) load {
	request, wantStatus := rig.Post(path, body), httpStatus("200")
	return load{
		socket: socket, connections: 32,
		request: func(buf []byte, _ int) []byte { return append(buf, request...) },
		check: func(reply []byte) (bool, error) {
			whole, err := wantStatus(reply)
			if whole && !bytes.Contains(reply, []byte(accepted)) {
				return false, fmt.Errorf("wanted %s, got %q", accepted, reply)
			}
			return whole, err
		},
	}
}

// httpStatus returns a check that wants one of the statuses.
func httpStatus(wanted ...string) func([]byte) (bool, error) {
	return func(reply []byte) (bool, error) {
		head, body, whole := bytes.Cut(reply, []byte("\r\n\r\n"))
		if !whole {
			return false, nil
		}
		status, isHTTP := bytes.CutPrefix(head, []byte("HTTP/1.1 "))
		if !isHTTP || !slices.Contains(wanted, string(status[:min(len(status), 3)])) {
			return false, fmt.Errorf("wanted status %s, got %q", wanted, head)
		}
		_, length, found := bytes.Cut(head, []byte("Content-Length: "))
		if !found { // HAProxy
			_, length, _ = bytes.Cut(head, []byte("content-length: "))
		}
		length, _, _ = bytes.Cut(length, []byte("\r\n"))
		size, err := strconv.Atoi(string(length))
		if err != nil || len(body) > size {
			return false, fmt.Errorf("a reply does not end where it says: %q", reply)
		}
		return len(body) == size, nil
	}
}

const saslService = "smtp"

// saslLoad wants each reply to start with verdict, "OK" or "NO".
func saslLoad(socket string, connections int, a account, verdict string) load {
	var request []byte
	for _, field := range []string{a.id, a.secret, saslService, ""} {
		request = append(binary.BigEndian.AppendUint16(request, uint16(len(field))), field...)
	}
	return load{
		socket: socket, connections: connections, redial: true,
		request: func(buf []byte, _ int) []byte { return append(buf, request...) },
		check: func(reply []byte) (bool, error) {
			if len(reply) < 2 || len(reply) < 2+int(binary.BigEndian.Uint16(reply)) {
				return false, nil
			}
			if !bytes.HasPrefix(reply[2:], []byte(verdict)) {
				return false, fmt.Errorf("wanted %s, got %q", verdict, reply[2:])
			}
			return true, nil
		},
	}
}

// once sends one request on each connection, and returns how long the last reply took.
func (l load) once() (time.Duration, error) {
	ended, cancel := context.WithCancel(context.Background())
	cancel()
	began := time.Now()
	_, err := l.run(ended)
	return time.Since(began), err
}

// refusesWrongSecret guards against timing a server that checks nothing.
func refusesWrongSecret(socket string, a account) error {
	l := httpLoad(socket, authPath, 1, a.forged())
	l.check = httpStatus("401")
	_, err := l.once()
	return err
}
