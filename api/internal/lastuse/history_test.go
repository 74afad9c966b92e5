package lastuse

import (
	"errors"
	"math/rand/v2"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"syscall"
	"testing"
	"time"
)

// The sample stands for files that are out there: never change it.
func TestFormatVersion1OpensWhole(t *testing.T) {
	at := func(text string) time.Time {
		parsed, err := time.Parse(time.DateTime, "2026-"+text)
		if err != nil {
			t.Fatal(err)
		}
		return parsed
	}
	want := &History{
		Version: 1, File: "/etc/tokend/token.shadow", Saved: at("12-25 10:00:00.5"), Final: true,
		Tokens: map[string]Use{
			"ci": {Since: at("06-01 08:00:00.25")},
			"web": {Since: at("07-01 08:00:00"), Last: at("12-25 09:59:00"), Secrets: []SecretUse{
				{"", at("12-24 18:30:00")}, {"4fGx09aZbQ7k", at("12-25 09:59:00")},
			}},
		},
		pauses: []pause{{at("11-01 03:00:00"), at("11-01 03:02:00")}},
	}
	got, err := Read("testdata")
	if err != nil || !reflect.DeepEqual(got, want) {
		t.Fatalf("read %+v, %v\nwant %+v", got, err, want)
	}
	for id, use := range want.Tokens {
		one := *want
		one.Tokens = map[string]Use{id: use}
		if got, err := ReadOne("testdata", id); err != nil || !reflect.DeepEqual(got, &one) {
			t.Errorf("read %+v, %v\nwant %+v", got, err, one)
		}
	}
}

func TestReadTakesOnlyARegularFileOfBoundedSize(t *testing.T) {
	sample, _ := filepath.Abs("testdata/" + fileName)
	for cause, plant := range map[string]func(path string) error{
		"symbolic links":     func(path string) error { return os.Symlink(sample, path) },
		"not a regular file": func(path string) error { return syscall.Mkfifo(path, 0o600) },
		"larger than 512 MiB": func(path string) error {
			return errors.Join(os.WriteFile(path, nil, 0o600), os.Truncate(path, maxFileSize+1))
		},
	} {
		dir := t.TempDir()
		if err := plant(filepath.Join(dir, fileName)); err != nil {
			t.Fatal(err)
		}
		if _, err := Read(dir); err == nil || !strings.Contains(err.Error(), cause) {
			t.Errorf("got %v, want an error with %q", err, cause)
		}
	}
}

func TestUnused(t *testing.T) {
	const span = 100 * day
	now := time.Now()
	ago := func(d time.Duration) time.Time { return now.Add(-d) }
	old := Use{Since: ago(2 * span)}
	for name, c := range map[string]struct {
		use     Use
		created time.Time
		pauses  []pause
		age     time.Duration // of the history
		want    bool
	}{
		"not tracked":                    {},
		"tracked for the span":           {use: Use{Since: ago(span)}, want: true},
		"tracked for less":               {use: Use{Since: ago(span - 1)}},
		"used before the span":           {use: Use{Since: old.Since, Last: ago(span + time.Second)}, want: true},
		"used in its first second":       {use: Use{Since: old.Since, Last: ago(span + time.Second - 1)}},
		"created before the span":        {use: old, created: ago(span), want: true},
		"created within it":              {use: old, created: ago(span - 1)},
		"a short pause":                  {use: old, pauses: []pause{{ago(2 * day), ago(day)}}, want: true},
		"a pause is not tracked time":    {use: Use{Since: ago(span)}, pauses: []pause{{ago(time.Second), now}}},
		"pauses that add up":             {use: old, pauses: []pause{{ago(9 * day), ago(8 * day)}, {ago(time.Second), now}}},
		"a long pause before the span":   {use: old, pauses: []pause{{ago(span + 9*day), ago(span)}}, want: true},
		"saved a while ago":              {use: old, age: day - time.Hour, want: true},
		"saved too long ago to know now": {use: old, age: day + time.Hour},
	} {
		h := History{Saved: ago(c.age), Tokens: map[string]Use{"ci": c.use}, pauses: c.pauses}
		if got := h.Unused("ci", c.created, span); got != c.want || h.Unused("unknown", never, span) {
			t.Errorf("%s: %v, want %v", name, got, c.want)
		}
	}
}

// A daemon without a state directory may have accepted anything during a pause.
func TestPausesDoNotCountAsTracked(t *testing.T) {
	h := newHost(t)
	h.create("ci")
	h.start()
	h.run(2 * day)
	h.restartAfter(10 * time.Minute)
	h.expectUnused(true, "ci", 2*day)
	h.expectUnused(false, "ci", 2*day+time.Second)
	h.expectUnused(false, "ci", time.Hour)
	h.run(time.Hour)
	h.expectUnused(true, "ci", time.Hour)

	h.stop()
	h.move(90 * day)
	h.expectUnused(false, "ci", day)
	h.start()
	h.expectUse("ci", h.now(), never)
	h.expectUnused(false, "ci", day)
}

func TestSettingTheClockTracksNothing(t *testing.T) {
	for _, step := range []time.Duration{50 * 365 * day, 5 * time.Hour, -time.Minute} {
		h, _, _, _ := usedHost(t)
		h.expectUnused(true, "ci", 30*time.Minute)
		h.move(step)
		h.save(false)
		h.expectUnused(false, "ci", 30*time.Minute)
	}
}

func TestManyPausesStayFewAndAreAllCovered(t *testing.T) {
	began := time.Now()
	h := History{Saved: began}
	for range 3 * maxPauses {
		h.addPause(h.Saved.Add(time.Second))
	}
	covered := began
	for _, p := range h.pauses {
		if p.From.Equal(covered) {
			covered = p.To
		}
	}
	if len(h.pauses) > maxPauses || !covered.Equal(h.Saved) {
		t.Errorf("%d pauses cover %v of %v", len(h.pauses), covered.Sub(began), h.Saved.Sub(began))
	}
}

// Whatever happens, a token is called unused for a span only if a daemon has
// watched this very token for that long without accepting it.
func TestUnusedNeverClaimsMoreThanWasTracked(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 1))
	durations := []time.Duration{time.Second, 2 * time.Minute, time.Hour, 5 * time.Hour}
	h := newHost(t)
	key := h.create("ci")
	h.start()
	var watched time.Duration // since the last use
	claims := 0
	for step := range 150 {
		switch d := durations[random.IntN(len(durations))]; random.IntN(8) {
		case 0:
			h.Touch("ci", key)
			watched = 0
			continue // it shows at the next save
		case 1:
			h.delete("ci")
			key, watched = h.create("ci"), 0
			continue
		case 2:
			h.crash()
			h.move(d)
			h.start()
		case 3, 4:
			h.restartAfter(d)
		default:
			h.run(d)
			watched += d
		}
		for _, span := range durations {
			if h.saved().unusedAt(h.now(), "ci", never, span) {
				if claims++; span > watched {
					t.Fatalf("step %d: unused for %v, though watched for only %v", step, span, watched)
				}
			}
		}
	}
	if claims == 0 {
		t.Error("no token was ever called unused")
	}
}
