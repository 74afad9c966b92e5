package rig

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"strconv"
	"strings"
	"syscall"
	"time"
)

// A Conn sends requests byte for byte as they are given, which no HTTP client would.
type Conn struct {
	net.Conn
	replies *bufio.Reader
}

// A Reply is a response with its body read.
type Reply struct {
	Status int
	Header http.Header
	Body   string
	Close  bool // the server says that it will close the connection
}

// Dial connects to address, and waits for room if a unix socket's backlog is full.
func Dial(network, address string) (*Conn, error) {
	conn, err := net.Dial(network, address)
	for began := time.Now(); errors.Is(err, syscall.EAGAIN) && time.Since(began) < timeout; {
		time.Sleep(time.Millisecond)
		conn, err = net.Dial(network, address)
	}
	if err != nil {
		return nil, err
	}
	return NewConn(conn), nil
}

// NewConn speaks HTTP on conn.
func NewConn(conn net.Conn) *Conn { return &Conn{conn, bufio.NewReader(conn)} }

// Request returns a request with no body. line is a method and a target.
func Request(line string, headers ...string) string {
	return strings.Join(append([]string{line + " HTTP/1.1", "Host: tokend"}, headers...), "\r\n") + "\r\n\r\n"
}

// Post returns a request with a body.
func Post(target, body string, headers ...string) string {
	return Request("POST "+target, append([]string{fmt.Sprint("Content-Length: ", len(body))}, headers...)...) + body
}

// Send writes all of text.
func (c *Conn) Send(text string) error {
	if err := c.SetWriteDeadline(time.Now().Add(timeout)); err != nil {
		return err
	}
	_, err := io.WriteString(c, text)
	return err
}

// Receive reads the next reply. Its error is io.EOF if the connection ends cleanly first.
func (c *Conn) Receive() (Reply, error) {
	if err := c.SetReadDeadline(time.Now().Add(timeout)); err != nil {
		return Reply{}, err
	}
	if _, err := c.replies.Peek(1); err != nil {
		return Reply{}, err
	}
	response, err := http.ReadResponse(c.replies, nil)
	if err != nil {
		return Reply{}, err
	}
	body, err := io.ReadAll(response.Body)
	return Reply{response.StatusCode, response.Header, string(body), response.Close}, err
}

// Ask sends all of a request and only then reads its reply, as simple clients do.
func (c *Conn) Ask(request string) (Reply, error) {
	if err := c.Send(request); err != nil {
		return Reply{}, err
	}
	return c.Receive()
}

// Ask makes one request of the sandbox's daemon, on a connection of its own.
func (s *Sandbox) Ask(request string) (Reply, error) {
	c, err := Dial("unix", s.Socket)
	if err != nil {
		return Reply{}, err
	}
	defer c.Close()
	return c.Ask(request)
}

// Metrics returns the daemon's samples by name and labels, as /metrics spells them.
func (s *Sandbox) Metrics() (map[string]float64, error) {
	reply, err := s.Ask(Request("GET /metrics"))
	if err != nil {
		return nil, err
	}
	if reply.Status != http.StatusOK {
		return nil, fmt.Errorf("/metrics answered %d: %s", reply.Status, reply.Body)
	}
	samples := make(map[string]float64)
	for line := range strings.Lines(reply.Body) {
		if space := strings.LastIndexByte(line, ' '); line[0] != '#' && space > 0 {
			if samples[line[:space]], err = strconv.ParseFloat(strings.TrimSpace(line[space:]), 64); err != nil {
				return nil, err
			}
		}
	}
	return samples, nil
}
